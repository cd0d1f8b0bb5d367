// Forks while another thread counts calls. A child that inherits the mutex locked would hang.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "dispatch/recording.h"

int main() {
  fp8::start_counting();
  std::jthread counter([](std::stop_token stop) {
    while (!stop.stop_requested()) fp8::count_call({});
  });
  while (fp8::counted_calls().empty()) continue;
  int finished = 0;
  for (int status = 0; finished < 100; ++finished) {
    if (fork() == 0) {
      alarm(10);
      fp8::count_call({});
      _exit(0);
    }
    if (wait(&status) < 0 || status) break;
  }
  printf("%d\n", finished);
}
