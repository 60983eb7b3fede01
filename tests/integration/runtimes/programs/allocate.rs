//! Reserves 300 MiB, or fails, in the way that its first argument names.

fn reserve(bytes: usize) {
    std::hint::black_box(Vec::<u8>::with_capacity(bytes));
}

fn main() {
    match std::env::args().nth(1).unwrap().as_str() {
        "main" => reserve(300 << 20),
        "thread" => std::thread::spawn(|| reserve(300 << 20)).join().unwrap(),
        "too-long" => reserve(usize::MAX),
        way => panic!("{}", way),
    }
    println!("finished");
}
