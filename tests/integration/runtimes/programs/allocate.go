// Reserves 2 GiB, or fails, in the way that its first argument names.
package main

import (
	"fmt"
	"os"
	"runtime/debug"
	"time"
)

var held []byte
var size = 2 << 30

func main() {
	// Each of these adds its stack to the dump that follows a fatal error.
	for i := 0; i < 1000; i++ {
		go time.Sleep(time.Hour)
	}
	switch os.Args[1] {
	case "too-long":
		size = 1 << 62
	case "thread-limit":
		debug.SetMaxThreads(1)
	}
	held = make([]byte, size)
	fmt.Println("finished")
}
