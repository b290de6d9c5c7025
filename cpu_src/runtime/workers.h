// Threads that help a caller if they can, and that it never waits for if they cannot.
//
// The caller offers its job to some workers and starts on it at once. When nothing is left to do,
// it takes back each offer that has not been accepted. So a worker that is asleep, or whose core is
// busy with another process, costs it nothing.
#pragma once

#include <memory>
#include <vector>

namespace po {

// What the caller and each helper run. It must return once the work is all taken, and not throw.
struct Job {
  virtual void help(int thread) = 0;

 protected:
  ~Job() = default;
};

struct Worker;

// One calling thread's workers.
class Team {
 public:
  ~Team() { shrink(0); }

  // Ends the workers beyond the first `size`.
  void shrink(size_t size);
  // To threads 1 to `helpers`, or to fewer if the system allows no more threads.
  void offer(Job& job, size_t helpers);
  // Waits for the workers that have accepted, spinning for `patience` seconds and then asleep.
  void close(double patience);

 private:
  std::vector<std::shared_ptr<Worker>> workers_;
  size_t offered_ = 0;
};

}  // namespace po
