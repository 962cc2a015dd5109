// All that may happen next, of which chance picks one step at a time, and the memory in which it happens.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <functional>
#include <map>

#include "require.h"
#include "simulator/deployment.h"

namespace kvferry::testing {

constexpr char kPoison = '\xEE';  // fills memory that holds no request

using Counts = std::map<std::string, i64>;

// Something that can be frozen: a rank, one direction of a connection, or a data path.
struct Gate {
    bool stalled = false;
};

struct Actor : Gate {
    virtual ~Actor() = default;

    // Follows each of its steps.
    virtual void settle() = 0;

    bool dead = false;
};

struct Step {
    Actor* actor;
    std::function<void()> action;
    std::array<const Gate*, 2> gates{};

    bool is_stalled() const {
        return actor->stalled || (gates[0] && gates[0]->stalled) || (gates[1] && gates[1]->stalled);
    }
};

// There is one at a time.
class World {
public:
    World(Deployment drawn, Random seeded, Counts& tally)
        : deployment(std::move(drawn)), random(seeded), counts(tally) {}

    // Addresses cross the wire, so they are the same in every run.
    i64 allocate(i64 nbytes) {
        static void* const arena = mmap(reinterpret_cast<void*>(kArenaAddress), kArenaBytes, PROT_READ | PROT_WRITE,
                                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(arena != MAP_FAILED && used_ + nbytes <= kArenaBytes, "the simulator has no more memory");
        char* memory = static_cast<char*>(arena) + used_;
        std::memset(memory, kPoison, nbytes);
        used_ += nbytes + kGapBytes;
        return reinterpret_cast<i64>(memory);
    }

    void later(Step step) { ready_.push_back(std::move(step)); }

    // A slow step waits until nothing else is left to do and time has passed.
    void slowly(Step step) { slow_.push_back(std::move(step)); }

    bool is_idle() const { return ready_.empty(); }
    bool has_slow_steps() const { return !slow_.empty(); }

    void run_one() {
        std::swap(random.among(ready_), ready_.back());
        Step step = std::move(ready_.back());
        ready_.pop_back();
        if (step.is_stalled()) return parked_.push_back(std::move(step));
        if (step.actor->dead) return;
        step.action();
        step.actor->settle();
        num_steps++;
    }

    void unpark() { make_ready(parked_); }
    void start_slow_steps() { make_ready(slow_); }

    const Deployment deployment;
    Random random;
    Counts& counts;
    i64 num_steps = 0;

private:
    static constexpr i64 kArenaAddress = i64{0x2000} << 32;
    static constexpr i64 kArenaBytes = MiB;
    static constexpr i64 kGapBytes = 64;

    void make_ready(std::vector<Step>& steps) {
        for (Step& step : steps) later(std::move(step));
        steps.clear();
    }

    std::vector<Step> ready_, parked_, slow_;
    i64 used_ = 0;
};

}  // namespace kvferry::testing
