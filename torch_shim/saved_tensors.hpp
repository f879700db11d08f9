// Learns which tensors autograd saves, and holds the large ones in its place.
//
// PyTorch's default hooks would take every tensor, parameters too, would make `torch.func` refuse to
// run, and would give way to any that the user sets. So this follows the constructor of
// `SavedVariable` instead, and hooks only those tensors for which that changes nothing.
#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "parking.hpp"
#include "redirect.hpp"

namespace vralloc_torch {

// A saved tensor as a description and a share of its storage, so that the storage's count of
// references says whether anything else can reach it.
class SavedTensor final : public torch::autograd::SavedVariableHooks {
 public:
  using Hooks = std::unique_ptr<SavedVariableHooks>;

  SavedTensor(const at::Tensor &tensor, std::shared_ptr<SavedStorage> storage)
      : storage_(std::move(storage)),
        keys_(tensor.key_set()),
        type_(tensor.dtype()),
        sizes_(tensor.sizes()),
        strides_(tensor.strides()),
        offset_(tensor.storage_offset()),
        version_(tensor.unsafeGetTensorImpl()->version_counter()),
        saved_version_(version_.current_version()) {}

  void call_pack_hook(const at::Tensor &) override {}

  at::Tensor call_unpack_hook() override {
    if (users_) return users_->call_unpack_hook();
    at::Tensor tensor = rebuild();
    // PyTorch leaves this check to hooks. Programs look for its words.
    TORCH_CHECK(version_.current_version() == saved_version_,
                "one of the variables needed for gradient computation has been modified by an inplace operation: [",
                tensor.toString(), " ", tensor.sizes(), "] is at version ", version_.current_version(),
                "; expected version ", saved_version_,
                " instead. torch.autograd.set_detect_anomaly(True) shows where.");
    return tensor;
  }

  // With none, compiled autograd unpacks the tensor as it does any other.
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data() const override {
    last_asked = const_cast<SavedTensor *>(this);
    return users_ ? users_->retrieve_unpack_hook_data() : std::nullopt;
  }

  // A variable takes one pair of hooks, so ours make way for the user's.
  static void register_users(torch::autograd::SavedVariable *variable, Hooks &&hooks) {
    last_asked = nullptr;
    variable->retrieve_unpack_hook_data();
    SavedTensor *const own = last_asked;
    if (!own || own->users_) return variable->register_hooks(std::move(hooks));
    const c10::AutoGradMode no_grad(false);
    hooks->call_pack_hook(own->rebuild());
    own->users_ = std::move(hooks);
    own->storage_.reset();
  }

 private:
  at::Tensor rebuild() {
    auto [storage, was_parked] = storage_->open();
    if (was_parked) Parking::of(storage.device().index()).wait_again(storage_);
    auto tensor = c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage), keys_, type_);
    tensor->set_sizes_and_strides(sizes_, strides_, offset_);
    tensor->set_version_counter(version_);
    return at::Tensor(std::move(tensor));
  }

  // The only way to a variable's hooks.
  static inline thread_local SavedTensor *last_asked = nullptr;

  std::shared_ptr<SavedStorage> storage_;
  c10::DispatchKeySet keys_;
  caffe2::TypeMeta type_;
  c10::DimVector sizes_, strides_;
  int64_t offset_;
  c10::VariableVersion version_;
  uint32_t saved_version_;
  Hooks users_;
};

// A Python function gets back the very object that it saved, which we would not give it.
class PythonObjects {
 public:
  explicit PythonObjects(const LoadedLibrary &bindings) : library_(dlopen(bindings.path(), RTLD_LAZY | RTLD_NOLOAD)) {}

  // Whether it is a `torch.Tensor` with no attributes.
  bool is_anonymous(const at::Tensor &tensor) const {
    if (!(wrap_ && tensor_class_ && has_gil_ && type_of_ && dict_of_ && size_of_ && drop_ && has_gil_())) return false;
    using Reference = std::unique_ptr<void, void (*)(void *)>;
    const Reference object(wrap_(tensor), drop_);
    if (!object || Reference(type_of_(object.get()), drop_).get() != *tensor_class_) return false;
    const Reference attributes(dict_of_(object.get(), nullptr), drop_);
    return attributes && size_of_(attributes.get()) == 0;
  }

 private:
  template <class T> T *find(const char *name) const {
    return reinterpret_cast<T *>(dlsym(library_, name) ?: dlsym(RTLD_DEFAULT, name));
  }

  void *library_;
  void *(*wrap_)(const at::TensorBase &) =
      find<void *(const at::TensorBase &)>("_Z16THPVariable_WrapRKN2at10TensorBaseE");
  void **tensor_class_ = find<void *>("THPVariableClass");
  int (*has_gil_)() = find<int()>("PyGILState_Check");
  void *(*type_of_)(void *) = find<void *(void *)>("PyObject_Type");
  void *(*dict_of_)(void *, void *) = find<void *(void *, void *)>("PyObject_GenericGetDict");
  ssize_t (*size_of_)(void *) = find<ssize_t(void *)>("PyDict_Size");
  void (*drop_)(void *) = find<void(void *)>("Py_DecRef");
};

class SavedTensors {
 public:
  // Where PyTorch was linked so that this finds nothing, nothing is parked.
  static void follow() {
    constexpr char constructor[] = "_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb";
    constexpr char register_hooks[] =
        "_ZN5torch8autograd13SavedVariable14register_hooksEOSt10unique_ptrINS0_18SavedVariableHooksESt14default_"
        "deleteIS3_EE";
    if (const auto core = LoadedLibrary::named("libtorch_cpu.so")) core->redirect(constructor, &save<false>);
    if (const auto bindings = LoadedLibrary::named("libtorch_python.so")) {
      python.emplace(*bindings);
      bindings->redirect(constructor, &save<true>);
      bindings->redirect(register_hooks, &SavedTensor::register_users);
    }
  }

 private:
  // Smaller ones would cost more in calls than they free.
  static constexpr size_t kSmallest = 4 << 20;

  template <bool kByPython>
  static void save(void *place, const at::Tensor &tensor, bool is_output, bool is_inplace_on_view) {
    auto *const variable = new (place) torch::autograd::SavedVariable(tensor, is_output, is_inplace_on_view);
    if (!is_large_and_dense(tensor) || variable->has_hooks()) return;
    try {
      const DeviceIndex device = tensor.device().index();
      Parking &parking = Parking::of(device);
      if (!parking.wants(tensor.storage().nbytes(), device) || !is_activation(tensor, is_output, kByPython)) return;
      auto storage = parking.save(tensor.storage(), c10::cuda::getCurrentCUDAStream(device));
      if (storage) variable->register_hooks(std::make_unique<SavedTensor>(tensor, std::move(storage)));
      parking.park_if_short();
    } catch (...) {
      variable->~SavedVariable();
      throw;
    }
  }

  static bool is_large_and_dense(const at::Tensor &tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet dense{Key::CUDA, Key::AutogradCUDA, Key::ADInplaceOrView, Key::AutocastCUDA};
    return tensor.defined() && tensor.key_set() == dense && tensor.has_storage() &&
           tensor.storage().nbytes() >= kSmallest;
  }

  static bool is_activation(const at::Tensor &tensor, bool is_output, bool by_python) {
    // Transforms, tracers and dispatch modes would see what hooking does.
    if (!c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_)) return false;
    // Sharding libraries give a weight other data between the two passes. A weight is a leaf, but
    // so is all that a Python function computes.
    const at::TensorBase &whole = tensor.is_view() ? tensor._base() : tensor;
    if (whole.is_leaf() && !is_output && (whole.requires_grad() || !by_python)) return false;
    return !by_python || python->is_anonymous(tensor);
  }

  static inline std::optional<PythonObjects> python;
};

}  // namespace vralloc_torch
