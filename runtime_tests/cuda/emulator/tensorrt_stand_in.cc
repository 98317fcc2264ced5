// TensorRT 10 as far as ONNX Runtime needs it to open a model. Its parser takes no node, and shows
// a test each model that it is asked about. No package has TensorRT's headers, so the interfaces
// are plain tables of functions.
#include <array>
#include <cstddef>
#include <cstdint>

namespace {

using Method = void* (*)(void* self, const void* data, size_t size, const char* path);
using Methods = std::array<Method, 128>;
using Listener = void (*)(const void* model, size_t size, const char* path);

constexpr size_t kSupportsModelV2 = 17;  // its place in nvonnxparser::IParser

Listener listener = nullptr;

void* Nothing(void* /*self*/, const void* /*data*/, size_t /*size*/, const char* /*path*/) {
  return nullptr;
}

void* Itself(void* self, const void* /*data*/, size_t /*size*/, const char* /*path*/) {
  return self;
}

void* Show(void* /*self*/, const void* model, size_t size, const char* path) {
  if (listener != nullptr) listener(model, size, path);
  return nullptr;
}

// TensorRT's classes call a virtual function of their own, or of the object that follows it.
struct Object {
  explicit Object(Method every) noexcept { methods.fill(every); }

  const Methods* table = &methods;
  Object* implementation = this;
  Methods methods{};
};

Object builder(Itself);  // It also serves as the networks that it creates.
Object registry(Nothing);
Object parser(Nothing);

}  // namespace

extern "C" {

void stand_in_listen(Listener function) { listener = function; }

int32_t getInferLibVersion() { return 101600; }
void* getPluginRegistry() { return &registry; }
void* createInferBuilder_INTERNAL() { return &builder; }

void* createNvOnnxParser_INTERNAL() {
  parser.methods[kSupportsModelV2] = Show;
  return &parser;
}
}
