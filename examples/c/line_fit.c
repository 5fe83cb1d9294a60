// Fits y = 3x - 1 by gradient descent, and ends on the same bits whichever workers are killed:
//
//   muster run -n 3 --drill kill --drill-interval 200ms -- ./line_fit 100000

#include <muster.h>
#include <stdio.h>
#include <stdlib.h>

enum { kSamples = 16, kWeights = 2 };

static void Check(muster_code code) {
  if (code == MUSTER_OK) return;
  fprintf(stderr, "line_fit: %s\n", muster_error_message());
  // The other workers have the result, or go on without this one, which was drained.
  _Exit(code == MUSTER_JOB_FINISHED || code == MUSTER_LEFT ? EXIT_SUCCESS : EXIT_FAILURE);
}

// The sample depends on the step and its index alone, so it is the same whoever computes it.
static void AddGradient(const float* weights, int64_t step, int64_t sample, muster_exact_sum* sum) {
  const float x = (float)(((step * kSamples) + sample) * 37 % 201 - 100) / 100;
  const float error = (weights[0] * x) + weights[1] - ((3 * x) - 1);
  const float gradient[kWeights] = {error * x, error};
  Check(muster_exact_sum_add(sum, gradient, kWeights, 0));
}

int main(int argc, char** argv) {
  char* rest = NULL;
  const int64_t steps = argc == 2 ? strtoll(argv[1], &rest, 10) : 0;
  if (steps < 1 || *rest != '\0') {
    fprintf(stderr, "usage: line_fit STEPS\n");
    return 2;
  }

  float weights[kWeights] = {0};
  const muster_buffer state = {
      .name = "weights", .data = weights, .count = kWeights, .type = MUSTER_FLOAT32};
  muster_replica* replica = NULL;
  muster_exact_sum* sum = NULL;
  Check(muster_replica_create(&state, 1, NULL, &replica));
  Check(muster_exact_sum_create(kWeights, kSamples, 32, &sum));

  int64_t step = 0;
  for (Check(muster_replica_next(replica, steps, &step)); step >= 0;
       Check(muster_replica_next(replica, steps, &step))) {
    int64_t sample = 0;
    int64_t end = 0;
    Check(muster_exact_sum_clear(sum));
    Check(muster_step_share(replica, kSamples, &sample, &end));
    for (; sample < end; ++sample) AddGradient(weights, step, sample, sum);
    Check(muster_step_allreduce(replica, muster_exact_sum_data(sum), kWeights, MUSTER_INT64,
                                MUSTER_SUM));

    int committed = 0;
    Check(muster_step_commit(replica, &committed));
    if (!committed) continue;
    float gradient[kWeights];
    Check(muster_exact_sum_read(sum, gradient, kWeights, 0));
    for (int i = 0; i < kWeights; ++i) weights[i] -= gradient[i] / 1024;
  }

  printf("slope %.9g, intercept %.9g\n", weights[0], weights[1]);
  muster_exact_sum_free(sum);
  muster_replica_free(replica);
  return EXIT_SUCCESS;
}
