// A libvulkan.so.1 that stands before the real one. From the call with the number in LOSE_AT on, the device is lost; from
// that in EXHAUST_AT on, nothing more can be created.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };
typedef void *(*Lookup)(void *, const char *);
// No wrapped function takes more than six words, or any float.
#define WORDS uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f

static int fails(const char *variable, const char *name) {
    static _Atomic int calls;
    const char *first = getenv(variable);
    if (!first || calls++ < atoi(first)) return 0;
    fprintf(stderr, "[%s fails]\n", name);
    return 1;
}

// A wait still waits, since the real device goes on with what it was given.
#define WAIT(name) static int (*real_##name)(WORDS); static int name(WORDS) { \
    int result = real_##name(a, b, c, d, e, f); return fails("LOSE_AT", #name) ? DEVICE_LOST : result; }
#define CALL(name, variable, code) static int (*real_##name)(WORDS); static int name(WORDS) { \
    return fails(variable, #name) ? code : real_##name(a, b, c, d, e, f); }
#define CREATE(name) CALL(name, "EXHAUST_AT", OUT_OF_DEVICE_MEMORY)
#define CREATING(X) X(vkAllocateMemory) X(vkMapMemory) X(vkCreateBuffer) X(vkCreateFence) X(vkCreateCommandPool) \
    X(vkAllocateCommandBuffers) X(vkCreateShaderModule) X(vkCreatePipelineLayout) X(vkCreateComputePipelines)
#define WRAP(wrapped) if (!strcmp(name, #wrapped)) return real_##wrapped = real, wrapped;

CREATING(CREATE)
CALL(vkQueueSubmit, "LOSE_AT", DEVICE_LOST)
WAIT(vkWaitForFences)

static Lookup of_device;

static void *on_device(void *device, const char *name) {
    void *real = of_device(device, name);
    CREATING(WRAP) WRAP(vkQueueSubmit) WRAP(vkWaitForFences)
    return real;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    void *real = ((Lookup)dlsym(dlopen(getenv("REAL_VULKAN"), RTLD_NOW), "vkGetInstanceProcAddr"))(instance, name);
    if (!strcmp(name, "vkGetDeviceProcAddr")) return of_device = real, on_device;
    return real;
}
