// Loads a model into two sessions of ONNX Runtime, which share their working memory.
#include <iostream>
#include <vralloc.hpp>
#include <vralloc/onnxruntime.hpp>

int main(int count, char** arguments) {
  if (count != 2) return std::cerr << "usage: onnxruntime_session MODEL\n", 2;
  Ort::Env env;
  Ort::SessionOptions options;
  vralloc::onnxruntime::append_cuda_provider(env, options, {{"device_id", "0"}});
  Ort::Session first(env, arguments[1], options), second(env, arguments[1], options);
  std::cout << vralloc::stats().allocated_bytes.current << " bytes of weights\n";
}
