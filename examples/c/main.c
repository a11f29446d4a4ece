/* Loads a model. With a prompt it streams an answer; without one it lists the ports and runs on zeros.
 *
 *     cc main.c $(pkg-config --cflags --libs flowg) -o example
 *     ./example cpu model.onnx
 *     ./example auto model.gguf "Why is the sky blue?"
 */
#include <flowg.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_INPUTS 16
#define MOST_RANK 8

static void show(const char *title, const FlowgTensors *tensors) {
    for (size_t i = 0; i < flowg_tensors_count(tensors); i++) {
        const FlowgTensor *tensor = flowg_tensors_get(tensors, i);
        printf("%s %s [", title, tensor->name);
        for (size_t axis = 0; axis < tensor->rank; axis++) {
            printf(axis ? ", %lld" : "%lld", (long long)tensor->shape[axis]);
        }
        printf("]");
        if (tensor->data && tensor->dtype == FLOWG_F32) printf(" starts with %g", *(const float *)tensor->data);
        printf("\n");
    }
}

static FlowgStatus run_on_zeros(const FlowgModel *model) {
    const FlowgTensors *ports = flowg_inputs(model);
    FlowgTensor inputs[MOST_INPUTS];
    int64_t shapes[MOST_INPUTS][MOST_RANK];
    size_t count = 0;
    show("input", ports);
    show("output", flowg_outputs(model));
    for (; count < flowg_tensors_count(ports) && count < MOST_INPUTS; count++) {
        FlowgTensor input = *flowg_tensors_get(ports, count);
        if (input.rank > MOST_RANK) break;
        input.bytes = flowg_dtype_size(input.dtype);
        for (size_t axis = 0; axis < input.rank; axis++) {
            shapes[count][axis] = input.shape[axis] < 0 ? 1 : input.shape[axis]; /* A free dimension gets 1. */
            input.bytes *= (size_t)shapes[count][axis];
        }
        input.shape = shapes[count];
        input.data = calloc(input.bytes, 1);
        inputs[count] = input;
    }

    FlowgTensors *outputs;
    FlowgStatus status = flowg_run(model, inputs, count, &outputs);
    show("result", outputs);
    flowg_tensors_free(outputs);
    while (count) free((void *)inputs[--count].data);
    return status;
}

static bool write_text(const char *text, size_t length, void *file) {
    return fwrite(text, 1, length, file) == length && fflush(file) == 0;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s DEVICE MODEL [PROMPT]\n", argv[0]);
        return 2;
    }
    FlowgModel *model;
    FlowgStatus status = flowg_load(argv[2], argv[1], 0, &model);
    if (status == FLOWG_STATUS_OK && argc > 3) {
        FlowgMessage message = {.role = "user", .content = argv[3]};
        FlowgDecoding decoding = {.max_tokens = 32};
        status = flowg_generate(model, &message, 1, &decoding, write_text, stdout);
    } else if (status == FLOWG_STATUS_OK) {
        status = run_on_zeros(model);
    }
    if (status != FLOWG_STATUS_OK) fprintf(stderr, "error: %s\n", flowg_last_error());
    flowg_free(model);
    return status != FLOWG_STATUS_OK;
}
