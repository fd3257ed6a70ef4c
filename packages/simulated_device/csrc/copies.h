// Non-blocking copies between a device and pinned memory, with the worst timing that streams allow.
//
// A copy lands as late as it may: when the host has waited for it, or when a kernel that is ordered after it
// needs its target. Where nothing orders a copy against another use of its device memory, either may come
// first on a GPU. Here that counts as a race, and the data that was at stake becomes NaN.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <list>

#include "streams.h"

namespace sim {

// These bytes are NaN in every floating-point type, and -1 as an index.
inline void poison(void* data, size_t size) { std::memset(data, 0xff, size); }

// Hides the simulation's own operators from autograd, autocast and the user's dispatch modes.
struct Unobserved : c10::impl::ExcludeDispatchKeyGuard {
  Unobserved()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                c10::autocast_dispatch_keyset | c10::python_ks) {}
};

inline void copy_now(at::Tensor target, const at::Tensor& source) {
  Unobserved unobserved;
  at::native::copy_(target, source);
}

// The last work that has touched some device memory.
struct Uses {
  Work last_write;
  Work last_use;
};

struct Copy {
  Work work;
  Clock clock;         // of its stream when it was launched
  const Uses* memory;  // on the device, until that is freed
  bool to_host;
  at::Tensor target;
  // A private duplicate of what the copy is to read. Pinned memory is read only when the copy lands.
  at::Tensor source;
  std::shared_ptr<char[]> pinned;

  void spoil() {
    ++counters.races;
    Unobserved unobserved;
    source = at::empty_like(source);
    poison(source.mutable_data_ptr(), source.nbytes());
  }
};

// In the order of their launches. It is never destroyed, since tensors outlive static destructors.
inline auto& copies_in_flight = *new std::list<Copy>;

inline void land_copies(Clock clock) {
  copies_in_flight.remove_if([&](const Copy& copy) {
    if (clock.includes(copy.work)) copy_now(copy.target, copy.source);
    return clock.includes(copy.work);
  });
}

inline void host_waits_for(Clock clock) {
  Lock lock(mutex);
  counters.waits += host_clock.merge(clock);
  for (Clock& each : clocks) each.merge(clock);
  land_copies(clock);
}

// Prepares device memory for a kernel that is about to run.
inline void use(Uses& memory, Work kernel, bool writes) {
  Clock needed;
  for (Copy& copy : copies_in_flight) {
    if (copy.memory != &memory || (copy.to_host && !writes)) continue;
    if (!clocks[kernel.stream].includes(copy.work)) {
      copy.spoil();
    } else if (!copy.to_host) {
      needed.merge(copy.clock);
    }
  }
  if (!copies_in_flight.empty()) land_copies(needed);
  memory.last_use = kernel;
  if (writes) memory.last_write = kernel;
}

// Lets go of device memory, which its next owner may use after the work that `clock` includes.
inline void forget(const Uses& memory, const Clock& clock) {
  copies_in_flight.remove_if([&](Copy& copy) {
    if (copy.memory != &memory) return false;
    if (!clock.includes(copy.work)) copy.spoil();
    copy.memory = nullptr;
    return !copy.to_host;
  });
}

// `target` and `source` are CPU tensors on the bytes of the two ends.
inline void launch_copy(int stream, Uses& memory, bool to_host, at::Tensor target, at::Tensor source,
                        std::shared_ptr<char[]> pinned) {
  Uses before = memory;
  Work work = launch(stream);
  if (to_host) {
    use(memory, work, false);
    memory = before;  // The copy in flight stands for this use.
    Unobserved unobserved;
    at::Tensor duplicate = at::empty_like(source);
    copy_now(duplicate, source);
    source = duplicate;
  }
  Copy copy{work, clocks[stream], &memory, to_host, target, source, pinned};
  if (!copy.clock.includes(to_host ? before.last_write : before.last_use)) copy.spoil();
  copies_in_flight.push_back(std::move(copy));
}

}  // namespace sim
