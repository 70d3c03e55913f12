// Shares primitives among threads and programs. oneDNN's own cache saves generating the code but
// not making the descriptor, which would dominate binding a program to a new shape.
#pragma once

#include <omp.h>

#include <list>
#include <map>
#include <mutex>

#include "primitives/primitive.hpp"

namespace trainrt {

template <class Key>
class PrimitiveCache {
 public:
  template <class Make>
  Call get(const Key& key, const Make& make) {
    const ThreadedKey threaded{key, omp_get_max_threads()};
    const std::scoped_lock lock(mutex_);
    if (const auto found = index_.find(threaded); found != index_.end()) {
      recent_.splice(recent_.begin(), recent_, found->second);
    } else {
      recent_.emplace_front(threaded, std::make_shared<const Primitive>(make()));
      index_.emplace(threaded, recent_.begin());
      if (recent_.size() > kCapacity) {
        index_.erase(recent_.back().first);
        recent_.pop_back();
      }
    }
    return Call(recent_.front().second);
  }

 private:
  static constexpr size_t kCapacity = 1024;
  using ThreadedKey = std::pair<Key, int>;
  using Entries = std::list<std::pair<ThreadedKey, std::shared_ptr<const Primitive>>>;

  std::mutex mutex_;
  Entries recent_;
  std::map<ThreadedKey, typename Entries::iterator> index_;
};

}  // namespace trainrt
