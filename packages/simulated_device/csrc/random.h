// Each device has a generator of its own, so that code which restores only the CPU's draws other numbers.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "streams.h"

namespace sim {

struct Generator final : c10::GeneratorImpl {
  at::Generator engine = at::detail::createCPUGenerator();

  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kType, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { engine.set_current_seed(seed); }
  uint64_t current_seed() const override { return engine.current_seed(); }
  uint64_t seed() override { return engine.seed(); }
  void set_offset(uint64_t offset) override { engine.set_offset(offset); }
  uint64_t get_offset() const override { return engine.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { engine.unsafeGetGeneratorImpl()->set_state(state); }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return engine.unsafeGetGeneratorImpl()->get_state();
  }

  GeneratorImpl* clone_impl() const override {
    auto* clone = new Generator(device().index());
    clone->engine = engine.clone();
    return clone;
  }
};

// Python makes these, since it has to show them as `torch.sim.default_generators`.
inline auto& default_generators = *new std::array<at::Generator, kDevices>;

// Lends a device's random state to the CPU's default generator. Some kernels, such as dropout's, take no
// other.
class DrawingFrom {
 public:
  explicit DrawingFrom(const at::Generator& generator) : generator_(generator) {
    TORCH_CHECK(generator.device().type() == kType, "Expected a 'sim' device type for generator but found '",
                generator.device().type(), "'");
    swap_states();
  }

  ~DrawingFrom() { swap_states(); }

 private:
  static inline std::recursive_mutex lending;  // The devices' backward threads take turns.
  std::lock_guard<std::recursive_mutex> lock_{lending};
  at::Generator generator_;

  void swap_states() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    at::Tensor state = cpu.get_state();
    cpu.set_state(generator_.get_state());
    generator_.set_state(state);
  }
};

}  // namespace sim
