// What the AMD library calls as it is loaded, doing nothing. With this in place of the HIP runtime,
// a torch without ROCm can read the library's kernel tables.
#pragma GCC visibility push(default)
extern "C" {
void* __hipRegisterFatBinary(void* binary) { return binary; }
void __hipRegisterFunction() {}
void __hipUnregisterFatBinary() {}
}
#pragma GCC visibility pop
