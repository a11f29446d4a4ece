/* flowg's C library. scripts/write-header generates this file from crates/flowg-c/src. */

#ifndef FLOWG_H
#define FLOWG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// What a call came to. After any but `FLOWG_STATUS_OK`, `flowg_last_error` has the message.
typedef enum FlowgStatus {
  // It succeeded.
  FLOWG_STATUS_OK,
  // An argument is null or out of range, or an input has a wrong name, type or shape.
  FLOWG_STATUS_BAD_INPUT,
  // The model, a file or the device failed.
  FLOWG_STATUS_FAILED,
  // flowg has a bug. Free the model.
  FLOWG_STATUS_INTERNAL,
} FlowgStatus;

// A model on a device. Any number of threads may use it at once.
typedef struct FlowgModel FlowgModel;

// Some tensors or ports, and the memory that they point to.
typedef struct FlowgTensors FlowgTensors;

// One turn of a chat.
typedef struct FlowgMessage {
  // "system", "user" or "assistant". A single message whose role is null is a text that is continued as it is.
  const char *role;
  // In UTF-8.
  const char *content;
} FlowgMessage;

// How a text is generated. All zeros mean greedy decoding until the model ends its text.
typedef struct FlowgDecoding {
  // The most tokens; 0 leaves it to the model and its context.
  size_t max_tokens;
  // Divides the logits; 0 always takes the likeliest token.
  float temperature;
  // Keeps this many of the likeliest tokens; 0 keeps all.
  size_t top_k;
  // Keeps the fewest tokens that hold this share of the probability; 0 keeps all.
  float top_p;
  // The same seed gives the same text.
  uint64_t seed;
  // A JSON schema that the text must match, or null.
  const char *json_schema;
} FlowgDecoding;

// Takes `length` bytes of UTF-8, which are whole characters and are followed by a zero. Returning false ends the text.
typedef bool (*FlowgWriter)(const char *text, size_t length, void *user);

// An element type: one of the `FLOWG_` constants below.
typedef uint32_t FlowgDtype;

// A named tensor whose elements lie in row-major order. As a port it has no data, and a free dimension is -1.
typedef struct FlowgTensor {
  // In UTF-8.
  const char *name;
  // The type of its elements.
  FlowgDtype dtype;
  // How many dimensions it has.
  size_t rank;
  // Their lengths.
  const int64_t *shape;
  // Its elements.
  const void *data;
  // How many bytes those take.
  size_t bytes;
} FlowgTensor;

// That of a port which is no plain tensor of known rank.
#define FLOWG_UNKNOWN 0

// One byte, 0 or 1.
#define FLOWG_BOOL 1

// `int8_t`
#define FLOWG_I8 2

// `uint8_t`
#define FLOWG_U8 3

// `int16_t`
#define FLOWG_I16 4

// `uint16_t`
#define FLOWG_U16 5

// `int32_t`
#define FLOWG_I32 6

// `uint32_t`
#define FLOWG_U32 7

// `int64_t`
#define FLOWG_I64 8

// `uint64_t`
#define FLOWG_U64 9

// IEEE half precision.
#define FLOWG_F16 10

// The upper half of a `float`.
#define FLOWG_BF16 11

// `float`
#define FLOWG_F32 12

// `double`
#define FLOWG_F64 13

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library, such as "0.1.0".
const char *flowg_version(void);

// The message of the last call that failed on this thread. It lasts until the next one fails there.
const char *flowg_last_error(void);

// Answers a chat of `count` messages, or continues a last one of the assistant, and hands the text to `writer` piece by piece, with `user`. If `decoding` is null, the
// model's own settings count. Texts that several threads ask for at once are decoded as one batch.
//
// # Safety
// So many messages lie at `messages`. Each string is null, or ends with a zero. `writer` returns, and does not jump or throw.
enum FlowgStatus flowg_generate(const struct FlowgModel *model,
                                const struct FlowgMessage *messages,
                                size_t count,
                                const struct FlowgDecoding *decoding,
                                FlowgWriter writer,
                                void *user);

// Loads any model that the command takes, on a device such as "cpu", or on "auto" if `device` is null. `threads` is for
// "cpu", where 0 means one for each core. On failure `*model` is null.
//
// # Safety
// The strings are null, or end with a zero.
enum FlowgStatus flowg_load(const char *source, const char *device, size_t threads, struct FlowgModel **model);

// Frees a model that no thread is using. Null is allowed.
void flowg_free(struct FlowgModel *model);

// The inputs that a run needs. They belong to the model. A language model has none.
const struct FlowgTensors *flowg_inputs(const struct FlowgModel *model);

// The outputs, as far as they are known before a run. They belong to the model.
const struct FlowgTensors *flowg_outputs(const struct FlowgModel *model);

// Runs a graph on `count` inputs, in any order. Free `*outputs` with `flowg_tensors_free`; on failure it is null.
//
// # Safety
// So many tensors lie at `inputs`, and their pointers are valid for their lengths.
enum FlowgStatus flowg_run(const struct FlowgModel *model,
                           const struct FlowgTensor *inputs,
                           size_t count,
                           struct FlowgTensors **outputs);

// The bytes of one element of a type; 0 if it is unknown.
size_t flowg_dtype_size(FlowgDtype dtype);

// How many there are; 0 for null.
size_t flowg_tensors_count(const struct FlowgTensors *tensors);

// One of them, which lasts as long as they do; null past the last.
const struct FlowgTensor *flowg_tensors_get(const struct FlowgTensors *tensors, size_t index);

// Frees the outputs of a run. Null is allowed.
void flowg_tensors_free(struct FlowgTensors *tensors);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FLOWG_H */
