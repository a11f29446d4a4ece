// A libvulkan.so.1 that stands before the real one, and prints a line for each vkQueueSubmit that has a dispatch in it.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef void *(*Lookup)(void *, const char *);
typedef struct {
    int type;
    void *next;
    uint32_t waits;
    void *semaphores, *stages;
    uint32_t count;
    void **buffers;
} Submit;

static Lookup of_device;
static int (*submit)(void *, uint32_t, const Submit *, uint64_t);
static int (*begin)(void *, const void *);
static void (*dispatch)(void *, uint32_t, uint32_t, uint32_t);
static void *computing[256];

static void **find(void *buffer) {
    void **place = computing;
    while (*place != buffer && place < computing + 255) place++;
    return place;
}

static int on_begin(void *buffer, const void *info) {
    *find(buffer) = NULL;
    return begin(buffer, info);
}

static void on_dispatch(void *buffer, uint32_t x, uint32_t y, uint32_t z) {
    if (*find(buffer) != buffer) *find(NULL) = buffer;
    dispatch(buffer, x, y, z);
}

static int on_submit(void *queue, uint32_t count, const Submit *submits, uint64_t fence) {
    fputs(*find(submits->buffers[0]) == submits->buffers[0] ? "vkQueueSubmit: run\n" : "vkQueueSubmit: load\n", stderr);
    return submit(queue, count, submits, fence);
}

static void *on_device(void *device, const char *name) {
    void *real = of_device(device, name);
    if (!strcmp(name, "vkQueueSubmit")) return submit = real, on_submit;
    if (!strcmp(name, "vkBeginCommandBuffer")) return begin = real, on_begin;
    if (!strcmp(name, "vkCmdDispatch")) return dispatch = real, on_dispatch;
    return real;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    void *real = ((Lookup)dlsym(dlopen(getenv("REAL_VULKAN"), RTLD_NOW), "vkGetInstanceProcAddr"))(instance, name);
    if (!strcmp(name, "vkGetDeviceProcAddr")) return of_device = real, on_device;
    return real;
}
