// A program whose time goes to one line of an inlined function, and with cgo to C as well.
package main

import "fmt"

func mix(x uint64) uint64 {
	return (x*x + 7) % 1000003 // the hot line
}

//go:noinline
func work(turns int) (x uint64) {
	for i := 0; i < turns; i++ {
		x = mix(x) // the call
	}
	return x
}

var inC = func() {}

func main() {
	inC()
	fmt.Println(work(50000000))
}
