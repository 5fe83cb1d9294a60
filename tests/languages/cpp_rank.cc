#include <array>
#include <cmath>
#include <iostream>
#include <string>

#include "muster/job.h"

int main() {
  const absl::Duration timeout = absl::Minutes(5);
  const muster::Job job = muster::Job::Initialize().value();
  absl::Status status = job.store().Set("language/" + std::to_string(job.rank()), "C++");
  status.Update(job.Barrier("introduced", timeout));
  const auto languages = job.store().List("language").value();
  std::array<double, 1> sum = {std::pow(10, job.rank())};
  status.Update(job.NewCommunicator().value().Allreduce(sum));
  if (!status.ok()) {
    std::cerr << status << "\n";
    return 1;
  }
  for (const auto& [key, language] : languages) std::cout << language << " ";
  std::cout << sum[0] << "\n";
}
