// The commands by which Python's backends make movers and run copies of their own.
#include "core.h"
#include "net/nixl/tcp_fallback.h"
#include "net/stream.h"

namespace kvferry {

i64 Core::add_stream(bool sending) {
    const Command command(*this);
    check_open();
    auto stream = std::make_shared<Stream>(static_cast<Environment&>(*this), completions_, sending);
    stream->number = endpoint_.add_mover(stream);
    return stream->number;
}

void Core::attach_stream(i64 mover, i64 socket) {
    const Command command(*this);
    dynamic_cast<Stream&>(*endpoint_.mover(mover)).attach(static_cast<int>(socket));
}

i64 Core::add_plugin(i64 name) {
    const Command command(*this);
    return endpoint_.add_mover(std::make_shared<PluginMover>(static_cast<Environment&>(*this), plugin_jobs_, name));
}

// Its `done` runs before this returns, so that Python's cancel of a plug-in's read has its effect at once.
void Core::end_plugin_job(i64 job, MaybeFault failure) {
    const Command command(*this);
    plugin_jobs_.end(job, std::move(failure));
    if (!stopped_) run_completions();
}

i64 Core::add_nixl_reader(nixl::AgentSpec agent, nixl::ReaderSpec spec, Words borders) {
    const Command command(*this);
    auto reader = std::make_shared<nixl::Reader>(nixl_agent(agent), completions_, std::move(spec), std::move(borders));
    return endpoint_.add_mover(reader);
}

i64 Core::add_nixl_mail_inlet(nixl::AgentSpec agent, i64 key, i64 max_bytes) {
    const Command command(*this);
    auto inlet = std::make_shared<nixl::MailInlet>(nixl_agent(agent), completions_, key, max_bytes);
    nixl_agent(agent).subscribe(inlet);
    return endpoint_.add_mover(inlet);
}

i64 Core::add_nixl_mail_outlet(nixl::AgentSpec agent, i64 key, std::string peer) {
    const Command command(*this);
    return endpoint_.add_mover(
        std::make_shared<nixl::MailOutlet>(nixl_agent(agent), completions_, key, std::move(peer)));
}

nixl::Agent& Core::nixl_agent(const nixl::AgentSpec& spec) {
    check_open();
    return nixl_agents_.try_emplace(spec.handle, spec, spin_s_).first->second;
}

i64 Core::start_copy(i64 mover_number, std::vector<Part> parts, i64 begin, i64 end, i64 src, i64 dst) {
    const PlanPtr plan = parts.empty() ? nullptr : std::make_shared<const Plan>(std::move(parts));
    const bool in_plan = plan && 0 <= begin && end <= plan->nbytes;
    if (begin >= end || !(in_plan || (src && dst))) {
        throw fault("UsageError", "a copy takes some bytes of its plan, or has two dense sides");
    }
    const Command command(*this);
    if (stopped_) throw link_closed();
    const i64 number = next_copy_++;
    const MoverPtr mover = endpoint_.mover(mover_number);
    const ChunkLabel label{0, 0, end - begin};
    const JobPtr job = make_job({plan, begin, end, src, dst}, label, [this, number](const MaybeFault& failure) {
        copies_.erase(number);
        emit(event::CopyEnded{number, failure});
    });
    copies_[number] = {mover, job};
    mover->start(job);
    return number;
}

bool Core::cancel_copy(i64 copy) {
    const Command command(*this);
    const auto* running = lookup(copies_, copy);
    return !running || running->first->cancel(running->second);
}

bool Core::is_copying(i64 copy) {
    const Command command(*this, true);
    return copies_.count(copy);
}

}  // namespace kvferry
