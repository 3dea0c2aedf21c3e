#include <cstdio>
#include <vector>

#include "smooth.h"
#include "squash.h"

int main() {
  const int64_t n = 100003;
  std::vector<float> x(n + 2), y(n);
  for (int64_t i = 0; i < n + 2; i++) x[i] = static_cast<float>(i % 4);

  // Keeping a workspace saves an allocation in each call. A null pointer also works.
  std::vector<char> workspace(smooth_workspace(n));
  if (smooth(x.data(), y.data(), n, workspace.data()) != 0 || squash(y.data(), n, nullptr) != 0) return 1;
  std::printf("%.4f %.4f\n", y[0], y[n - 1]);
}
