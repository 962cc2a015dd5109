// Drives the protocol and staging through seeded schedules: simulate [SCHEDULES [FIRST_SEED]]
#include "simulator/schedule.h"
#include "system.h"

using namespace kvferry;
using namespace kvferry::testing;

namespace {

// What went wrong, if anything did.
std::optional<std::string> run_schedule(i64 seed, Counts& counts) {
    Random random(seed);
    const Deployment deployment = draw_deployment(random);
    const std::string where =
        text(" (", kMoodNames[static_cast<int>(deployment.mood)], ", ", deployment.link.name, ")");
    try {
        Schedule(deployment, random, counts).run();
        return std::nullopt;
    } catch (const Fault& why) {
        return text("the core threw ", why.kind, ": ", why.text, where);
    } catch (const std::exception& error) {
        return text(error.what(), where);
    }
}

}  // namespace

int main(int argc, char** argv) {
    const long num_schedules = argc > 1 ? std::stol(argv[1]) : 20'000;
    const long first = argc > 2 ? std::stol(argv[2]) : 0;
    const double began = monotonic();
    Counts counts;
    for (long seed = first; seed < first + num_schedules; seed++) {
        if (const std::optional<std::string> failure = run_schedule(seed, counts)) {
            std::printf("seed %ld: %s\nrepeat it with: make simulate SEED=%ld SCHEDULES=1\n", seed, failure->c_str(),
                        seed);
            return 1;
        }
    }
    std::printf("%ld schedules kept every promise, in %.0f s\n", num_schedules, monotonic() - began);
    for (const auto& [name, count] : counts) std::printf("%12ld %s\n", count, name.c_str());
}
