// Registers the simulated device with torch, and exports what Python needs. The headers hold the simulation.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_cpu_dispatch.h>

#include "autocast.h"

namespace sim {

// Through this, torch reaches the current device, streams and events.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  static Stream stream_on(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kType, index_of(device)), id);
  }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current_device, index_of(device))};
  }

  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getStream(Device device) const override {
    return stream_on(device, current_stream_ids[index_of(device)]);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> taken;
    return stream_on(device, 1 + taken++ % (kStreamsPerDevice - 1));
  }

  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream_ids[stream.device_index()], stream.id()));
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    destroyEvent(*event, 0);
    *event = new Event{clocks[number_of(stream)], std::chrono::steady_clock::now()};
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void block(void* event, const Stream& stream) const override {
    Lock lock(mutex);
    if (event) clocks[number_of(stream)].merge(static_cast<Event*>(event)->clock);
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(static_cast<Event*>(event)->clock);
  }

  void synchronizeStream(const Stream& stream) const override { host_waits_for(Work{number_of(stream)}); }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    Lock lock(mutex);
    Clock all;
    for (int id = 0; id < kStreamsPerDevice; ++id)
      all.merge(clocks[number_of(stream_on({kType, device}, id))]);
    host_waits_for(all);
  }

  // Work is over only once the host has waited for it.
  static bool is_over(Clock clock) {
    Lock lock(mutex);
    return !Clock(host_clock).merge(clock);
  }

  bool queryEvent(void* event) const override { return !event || is_over(static_cast<Event*>(event)->clock); }
  bool queryStream(const Stream& stream) const override { return is_over(clocks[number_of(stream)]); }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end),
                "Both events must be completed before calculating elapsed time.");
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    allocator.recordStream(pointer, stream);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return std::exchange(current_device, index_of({kType, device}));
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return bool(PinnedAllocator::buffer_with(data)); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generators[index_of({kType, device})];
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(index_of({kType, device}));
  }

  // FSDP frees and restores its gathered weights this way.
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override {
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr resized = allocator.allocate(size);
    if (size && storage.nbytes()) {
      Lock lock(mutex);
      use(block_of(storage.data_ptr())->uses, launch_on(storage.device()), false);
      std::memcpy(resized.get(), storage.data(), std::min(size, storage.nbytes()));
    }
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(size);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

auto on_the_host() { return torch::CppFunction::makeFromBoxedFunction<&run_on_the_host>(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(on_the_host()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_stream);
  library.impl("histc", histc);
  library.impl("_has_compatible_shallow_copy_type", may_take_the_data);
  // For an unknown device, torch would refuse these or build them from other operators, with more memory.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    library.impl(name, on_the_host());
  // Likewise, attention would keep all of its scores.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(at::cpu::_fused_sdp_choice);
}

// The copy resolves a lazy conjugate or negation itself. torch's fallback would copy to do so, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY(sim, library) {
  library.def("expose(Tensor tensor) -> Tensor", torch::dispatch(c10::DispatchKey::PrivateUse1, expose));
}

}  // namespace sim

extern "C" {

sim::Counters* sim_counters() { return &sim::counters; }

sim::Limits* sim_limits(int device) { return &sim::memories[device].limits; }

void sim_reset() {
  sim::counters = {};
  for (sim::DeviceMemory& memory : sim::memories) memory.limits = {};
}

void sim_before_a_kernel(c10::TensorImpl* tensor, bool writes) {
  at::Tensor owner(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
  sim::use(owner, sim::launch_on(owner.device()), writes);
}

void sim_set_default_generator(int device, c10::GeneratorImpl* generator) {
  sim::default_generators[device] =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}
}
