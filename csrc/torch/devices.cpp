#include "torch/devices.h"

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <utility>

namespace fp8::torch {
namespace {

using OpenDevice = decltype(&fp8_open_device);
constexpr int kMaxGpus = 128;        // torch's device index has 8 bits.
constexpr int64_t kAlignment = 512;  // That of torch's GPU allocator.

std::mutex mutex;
std::deque<Device> opened;
std::atomic<const Device*> cpu, gpus[kMaxGpus];
OpenDevice open_gpu;
std::string missing_gpu_message;

OpenDevice load(const std::string& path, int binding = RTLD_NOW) {
  void* library = dlopen(path.c_str(), binding | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "fp8_open_device") : nullptr;
  if (!entry) fail("cannot load a kernel library: ", dlerror());
  return reinterpret_cast<OpenDevice>(entry);
}

Device open(OpenDevice open_device, int index, const char* target) {
  Device device = {};
  const char* error = open_device(index, target, &device);
  if (!error) return device;
  const std::string card = target ? target : "GPU " + text(index) + " (" + device.target + ")";
  if (std::strcmp(error, kNotBuilt)) fail("cannot use ", card, ": ", error);
  fail("cannot use ", card, ": ", error,
       ". In torch_fp8's source folder, run: TORCH_FP8_ARCHS=", device.target,
       " pip install --force-reinstall --no-deps .");
}

}  // namespace

void use_cpu_library(const std::string& path) {
  const std::lock_guard lock(mutex);
  cpu = &opened.emplace_back(open(load(path), 0, nullptr));
}

void use_gpu_library(const std::string& path) {
  const std::lock_guard lock(mutex);
  open_gpu = load(path);
}

void set_missing_gpu_message(const std::string& message) {
  const std::lock_guard lock(mutex);
  missing_gpu_message = message;
}

const Device& device_at(DeviceIndex index) {
  if (index == kCpu) return *cpu;
  if (index < 0 || index >= kMaxGpus) fail("there is no GPU ", index);
  if (const Device* device = gpus[index]) return *device;
  const std::lock_guard lock(mutex);
  if (!open_gpu) fail(missing_gpu_message);
  if (!gpus[index]) gpus[index] = &opened.emplace_back(open(open_gpu, index, nullptr));
  return *gpus[index];
}

Device describe_target(const std::string& library_path, const std::string& target) {
  // A description calls nothing in the GPU's runtime, which may be absent.
  return open(load(library_path, RTLD_LAZY), 0, target.c_str());
}

DeviceGuard::DeviceGuard(DeviceIndex index) {
  if (index != kCpu && aoti_torch_create_device_guard(index, &handle_))
    fail("cannot select GPU ", index);
}

DeviceGuard::~DeviceGuard() {
  if (handle_) aoti_torch_delete_device_guard(handle_);
}

Call::Call(DeviceIndex index) : DeviceGuard(index), Executor(index, device_at(index)) {
  context = {.device_index = index,
             .compute_units = device.compute_units,
             .parallel_for = torch_parallel_for};
  if (uint32_t threads; !device.compute_units && !torch_get_num_threads(&threads)) {
    context.compute_units = threads;
  }
  if (index != kCpu && aoti_torch_get_current_cuda_stream(index, &context.stream)) {
    fail("cannot get the current stream of GPU ", index);
  }
}

void* Call::allocate(int64_t bytes) {
  if (!bytes) return nullptr;
  const size_t taken = round_up(bytes, kAlignment);
  if (taken > reserved_.size())
    return temporaries_.emplace_back(Tensor::empty_bytes(bytes, index)).mutable_data();
  return std::exchange(reserved_, reserved_.subspan(taken)).data();
}

void Call::reserve(std::initializer_list<int64_t> sizes) {
  size_t bytes = 0;
  for (int64_t size : sizes) bytes += round_up(size, kAlignment);
  reserved_ = {static_cast<char*>(allocate(bytes)), bytes};
}

}  // namespace fp8::torch
