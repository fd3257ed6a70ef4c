// Streams, events, and what the host knows of them.
//
// Kernels run at once, so a stream holds no work. It is a vector clock, which says for every stream how much
// of that stream's work is certain to be over before its own next piece begins. Waiting merges two clocks.
#pragma once

#include <c10/core/Stream.h>

#include <array>
#include <chrono>
#include <mutex>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;
// As on CUDA, new streams come from a pool in turn. Each device's first stream is its default.
constexpr int kStreamsPerDevice = 16;
constexpr int kStreams = kDevices * kStreamsPerDevice;

// One lock guards all of the simulation's state. It is never held while a kernel or Python runs.
inline std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// What tests can count. Python mirrors this layout.
struct Counters {
  int64_t reads;  // copies of values to the host, blocking or not
  int64_t waits;  // times that the host has blocked for work that may not have been over
  int64_t races;  // uses of memory that nothing orders against a non-blocking copy
};
inline Counters counters{};

// One piece of work: the so-manyth on its stream.
struct Work {
  int stream = 0;
  int64_t position = 0;
};

struct Clock {
  std::array<int64_t, kStreams> positions{};

  bool includes(Work work) const { return positions[work.stream] >= work.position; }

  // Returns whether this clock has moved.
  bool merge(const Clock& other) {
    auto before = positions;
    for (int stream = 0; stream < kStreams; ++stream)
      positions[stream] = std::max(positions[stream], other.positions[stream]);
    return positions != before;
  }
};

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

inline std::array<Clock, kStreams> clocks;
inline Clock host_clock;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kDevices> current_stream_ids{};

inline c10::DeviceIndex index_of(c10::Device device) {
  c10::DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < kDevices, "There is no device sim:", int(index), ".");
  return index;
}

inline int number_of(c10::Stream stream) {
  return index_of(stream.device()) * kStreamsPerDevice + stream.id();
}

inline int current_stream(c10::DeviceIndex device) {
  return device * kStreamsPerDevice + current_stream_ids[device];
}

inline Work latest_work(int stream) { return {stream, clocks[stream].positions[stream]}; }

inline Work launch(int stream) { return {stream, ++clocks[stream].positions[stream]}; }

}  // namespace sim
