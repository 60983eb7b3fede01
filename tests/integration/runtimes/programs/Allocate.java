import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;

/** Takes 150 MiB, or fails, in the way that its first argument names. */
public class Allocate {
    static void fill(int depth, boolean direct) {
        if (depth > 0) {
            fill(depth - 1, direct);
            return;
        }
        List<ByteBuffer> held = new ArrayList<>();
        while (held.size() < 1500) {
            held.add(direct ? ByteBuffer.allocateDirect(100 << 10) : ByteBuffer.allocate(100 << 10));
        }
    }

    public static void main(String[] arguments) {
        switch (arguments[0]) {
            case "main" -> fill(2000, false);
            case "direct" -> fill(0, true);
            case "thread" -> CompletableFuture.runAsync(() -> fill(0, false)).join();
            case "too-long" -> System.out.println(new byte[Integer.MAX_VALUE].length);
            case "thread-limit" -> new Thread(null, () -> {}, "vast", 1L << 50).start();
            case "carried-on" -> {
                try {
                    fill(0, false);
                } catch (OutOfMemoryError error) {
                    error.printStackTrace();
                }
                throw new IllegalStateException("record 7");
            }
        }
        System.out.println("finished");
    }
}
