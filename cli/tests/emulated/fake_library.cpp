// A library that answers only the queries by which the driver and NVRTC are chosen.
// Without MAJOR it is a link-time stub of both. Otherwise it is NVRTC MAJOR.0, for sm_75 and MAX_ARCHITECTURE.
#include <dlfcn.h>

#include <cstdio>

extern "C" {
#ifndef MAJOR
constexpr int CUDA_ERROR_STUB_LIBRARY = 34;
int cuInit(unsigned) { return CUDA_ERROR_STUB_LIBRARY; }
int cuDriverGetVersion(int*) { return CUDA_ERROR_STUB_LIBRARY; }
int nvrtcVersion(int*, int*) { return 0; }
#else
int nvrtcVersion(int* major, int* minor) {
    *major = MAJOR;
    *minor = 0;
    return 0;
}
int nvrtcGetNumSupportedArchs(int* count) {
    *count = 2;
    return 0;
}
int nvrtcGetSupportedArchs(int* architectures) {
    architectures[0] = 75;
    architectures[1] = MAX_ARCHITECTURE;
    return 0;
}

// Every compilation fails. The log says whether the builtins can be loaded by name, as NVRTC loads them.
int nvrtcCompileProgram(void*, int, const char**) { return 6; }
int nvrtcGetProgramLogSize(void*, size_t* bytes) {
    *bytes = 64;
    return 0;
}
int nvrtcGetProgramLog(void*, char* log) {
    char name[64];
    snprintf(name, sizeof name, "libnvrtc-builtins.so.%d.0", MAJOR);
    snprintf(log, 64, "builtins %s", dlopen(name, RTLD_LAZY) ? "found" : "missing");
    return 0;
}
int nvrtcCreateProgram(void**, const char*, const char*, int, const char**, const char**) { return 0; }
int nvrtcDestroyProgram(void**) { return 0; }
int nvrtcGetCUBINSize(void*, size_t*) { return 4; }
int nvrtcGetCUBIN(void*, char*) { return 4; }
#endif
}
