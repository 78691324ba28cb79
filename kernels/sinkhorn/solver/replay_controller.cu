// For tests: runs the device controller on recorded results, and stores the commands that it queues.
#include "sinkhorn/solver/controller.cuh"

// The results of the previous commands. If they are an iterate and `excess` is positive, it is refined.
struct ReplayStep {
    CommandResults results;
    double excess;
};

// `lists` has the commands of `Controller::start`, and then those of each step.
struct ReplayArgs {
    ControllerConfig config;
    i64 initialization, step_count;
    double* vectors;
    const double* softmins;
    const ReplayStep* steps;
    CommandList* lists;
};

KERNEL(replay_controller, ReplayArgs, 1) {
    if (threadIdx.x > 0) {
        return;
    }
    Controller& controller = *(Controller*)get_shared_memory();
    controller.start(args.config, args.initialization, args.vectors, args.softmins, args.lists[0]);
    for (i64 index = 0; index < args.step_count; index++) {
        const ReplayStep& step = args.steps[index];
        CommandList& list = args.lists[index + 1];
        if (controller.advance(step.results, list) == ITERATE_READY &&
            !controller.repeat_if_imprecise(step.results.transport_cost, list) && step.excess > 0) {
            controller.refine(step.excess, list);
        }
    }
}
