// Reserves 300 MiB, or fails, in the way that its first argument names. It is also built as a library.
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

char* volatile held;

extern "C" void reserve() { held = new char[300 << 20]; }

int main(int, char** arguments) {
    std::string way = arguments[1];
    if (way == "main") reserve();
    if (way == "thread") std::thread(reserve).join();
    if (way == "too-long") std::vector<int>().reserve(-1);
    std::puts("finished");
}
