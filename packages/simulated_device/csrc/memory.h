// A caching allocator for the devices, and pinned memory for the host.
//
// The rules are those of torch's allocator for CUDA: it reserves segments, cuts blocks from them, keeps freed
// blocks for the stream that had them, and gives segments back only when it runs short. Segments are 64 times
// smaller here, so that a toy model fragments them as a real one does.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <set>

#include "copies.h"

namespace sim {

constexpr size_t kKiB = 1024;
constexpr size_t kAlignment = 512;
constexpr size_t kLargestSmallBlock = 16 * kKiB;
constexpr size_t kSmallSegment = 32 * kKiB;
constexpr size_t kLargestMediumBlock = 160 * kKiB;
constexpr size_t kMediumSegment = 320 * kKiB;

inline size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

inline size_t segment_size_for(size_t size) {
  if (size <= kLargestSmallBlock) return kSmallSegment;
  return size <= kLargestMediumBlock ? kMediumSegment : round_up(size, kSmallSegment);
}

struct Block {
  int stream;
  bool is_small;
  size_t size;
  int64_t segment = 0;  // Numbered, so that no choice depends on the host's addresses.
  char* data = nullptr;
  Block* previous = nullptr;  // The neighbours in its segment.
  Block* next = nullptr;
  bool is_free = true;
  size_t requested = 0;
  Uses uses;
  std::set<int> recorded_streams;

  c10::Device device() const { return {kType, c10::DeviceIndex(stream / kStreamsPerDevice)}; }
};

struct BestFit {
  bool operator()(const Block* a, const Block* b) const {
    return std::tie(a->stream, a->is_small, a->size, a->segment, a->data) <
           std::tie(b->stream, b->is_small, b->size, b->segment, b->data);
  }
};

// What tests can set for each device. Python mirrors this layout.
struct Limits {
  int64_t capacity = int64_t(4) << 30;
  double fraction = 1;              // of the capacity, that this process may reserve
  int64_t failing_allocation = -1;  // So many more succeed, and then one fails although there is room.
};

class DeviceMemory {
 public:
  Limits limits;
  c10::CachingDeviceAllocator::DeviceStats stats;

  Block* allocate(size_t requested, int stream) {
    size_t size = round_up(requested, kAlignment);
    Block wanted{stream, size <= kLargestSmallBlock, size};
    if (limits.failing_allocation >= 0 && limits.failing_allocation-- == 0) refuse(size);
    Block* block = take_from_the_cache(wanted);
    if (!block) block = reserve_a_segment(wanted);
    // A remainder that would be too small stays with the block, and counts as allocated.
    if (block->size - size > (block->is_small ? 0 : kLargestSmallBlock)) split(block, size);
    block->is_free = false;
    block->requested = requested;
    // The block's last owner may have queued any work on this stream.
    block->uses = {latest_work(stream), latest_work(stream)};
    stats.allocation[0].increase(1);
    stats.allocated_bytes[0].increase(block->size);
    stats.active_bytes[0].increase(block->size);
    stats.requested_bytes[0].increase(requested);
    report_to_the_profiler(block, int64_t(block->size));
    return block;
  }

  void free(Block* block) {
    // record_stream makes the allocator hold a block back until those streams have caught up.
    Clock before_reuse = clocks[block->stream];
    for (int stream : std::exchange(block->recorded_streams, {})) before_reuse.merge(clocks[stream]);
    forget(block->uses, before_reuse);
    poison(block->data, block->size);
    stats.allocation[0].decrease(1);
    stats.allocated_bytes[0].decrease(block->size);
    stats.active_bytes[0].decrease(block->size);
    stats.requested_bytes[0].decrease(block->requested);
    report_to_the_profiler(block, -int64_t(block->size));
    block->is_free = true;
    if (block->next && block->next->is_free) {
      cache_.erase(block->next);
      absorb_the_next(block);
    }
    if (block->previous && block->previous->is_free) {
      block = block->previous;
      cache_.erase(block);
      absorb_the_next(block);
    }
    cache_.insert(block);
  }

  void release_unused_segments() {
    for (Block* block : std::vector(cache_.begin(), cache_.end())) {
      if (block->previous || block->next) continue;
      cache_.erase(block);
      stats.reserved_bytes[0].decrease(block->size);
      std::free(block->data);
      delete block;
    }
  }

  int64_t reserved() const { return stats.reserved_bytes[0].current; }

 private:
  std::set<Block*, BestFit> cache_;
  int64_t segments_ = 0;

  Block* take_from_the_cache(Block& wanted) {
    auto found = cache_.lower_bound(&wanted);
    bool fits =
        found != cache_.end() && (*found)->stream == wanted.stream && (*found)->is_small == wanted.is_small;
    return fits ? cache_.extract(found).value() : nullptr;
  }

  Block* reserve_a_segment(const Block& wanted) {
    size_t size = segment_size_for(wanted.size);
    auto has_room = [&] { return double(reserved()) + size <= limits.fraction * limits.capacity; };
    if (!has_room()) {
      ++stats.num_alloc_retries;
      release_unused_segments();
    }
    if (!has_room()) refuse(wanted.size);
    auto* data = static_cast<char*>(std::aligned_alloc(kAlignment, size));
    TORCH_CHECK(data, "The host has no room for the simulated device's memory.");
    poison(data, size);
    stats.reserved_bytes[0].increase(size);
    return new Block{wanted.stream, wanted.is_small, size, ++segments_, data};
  }

  void refuse(size_t size) {
    ++stats.num_ooms;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "sim out of memory. Tried to allocate ", size, " bytes, with ",
                     stats.allocated_bytes[0].current, " allocated and ", reserved(), " reserved of ",
                     int64_t(limits.fraction * limits.capacity), ".");
  }

  void split(Block* block, size_t size) {
    auto* rest = new Block{block->stream,      block->is_small, block->size - size, block->segment,
                           block->data + size, block,           block->next};
    if (rest->next) rest->next->previous = rest;
    block->next = rest;
    block->size = size;
    cache_.insert(rest);
  }

  static void absorb_the_next(Block* block) {
    Block* absorbed = block->next;
    block->size += absorbed->size;
    block->next = absorbed->next;
    if (block->next) block->next->previous = block;
    delete absorbed;
  }

  void report_to_the_profiler(const Block* block, int64_t change) const {
    c10::reportMemoryUsageToProfiler(block->data, change, stats.allocated_bytes[0].current, reserved(),
                                     block->device());
  }
};

inline auto& memories = *new std::array<DeviceMemory, kDevices>;

// Storages without bytes have no block.
inline Block* block_of(const c10::DataPtr& pointer) { return static_cast<Block*>(pointer.get_context()); }

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, c10::Device(kType, current_device)};
    Lock lock(mutex);
    Block* block = memories[current_device].allocate(size, current_stream(current_device));
    return {block->data, block, release, block->device()};
  }

  static void release(void* context) {
    Lock lock(mutex);
    auto* block = static_cast<Block*>(context);
    memories[block->device().index()].free(block);
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {
    Lock lock(mutex);
    for (DeviceMemory& memory : memories) memory.release_unused_segments();
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    Lock lock(mutex);
    if (Block* block = block_of(pointer)) block->recorded_streams.insert(number_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Lock lock(mutex);
    return memories.at(device).stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    Lock lock(mutex);
    memories.at(device).stats.num_ooms = 0;
    memories.at(device).stats.num_alloc_retries = 0;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    Lock lock(mutex);
    auto& stats = memories.at(device).stats;
    for (auto* each : {&stats.allocation, &stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes,
                       &stats.reserved_bytes})
      (*each)[0].reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    Lock lock(mutex);
    const DeviceMemory& memory = memories.at(device);
    return {std::max<int64_t>(0, memory.limits.capacity - memory.reserved()), memory.limits.capacity};
  }
};

// Copies in flight share the ownership of pinned memory, as torch's events on it make them do.
struct PinnedAllocator final : c10::Allocator {
  struct Buffer {
    std::shared_ptr<char[]> bytes;
    size_t size;
  };
  static inline auto& buffers = *new std::map<const char*, Buffer, std::greater<>>;

  c10::DataPtr allocate(size_t size) override {
    std::shared_ptr<char[]> bytes(static_cast<char*>(c10::alloc_cpu(size + 1)), c10::free_cpu);
    poison(bytes.get(), size);
    Lock lock(mutex);
    buffers[bytes.get()] = {bytes, size};
    return {bytes.get(), bytes.get(), release, c10::Device(c10::kCPU)};
  }

  static void release(void* data) {
    Lock lock(mutex);
    buffers.erase(static_cast<char*>(data));
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }

  // Returns null for memory that is not pinned.
  static std::shared_ptr<char[]> buffer_with(const void* data) {
    Lock lock(mutex);
    auto found = buffers.lower_bound(static_cast<const char*>(data));
    bool is_inside = found != buffers.end() && data <= found->first + found->second.size;
    return is_inside ? found->second.bytes : nullptr;
  }
};

inline auto& allocator = *new Allocator;
inline auto& pinned_allocator = *new PinnedAllocator;

}  // namespace sim
