package main

// void in_c(void) { for (volatile int i = 0; i < 30000000; i++); }
import "C"

func init() {
	inC = func() { C.in_c() }
}
