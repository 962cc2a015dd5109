// How a request finds its senders: it follows the routes that are kept, and asks Python for the others.
#include "protocol/recv_state.h"

namespace kvferry {
namespace {

constexpr i64 kUnreachableEntry = -1;  // stands for a DP group when the caller's own address does not answer

}  // namespace

void RecvStateMachine::add_route(const std::string& instance, const RoutePtr& route, bool keep) {
    Source& source = sources_[instance];
    source.num_groups = route->spec.num_groups;
    if (keep) source.routes[route->spec.group] = route;
    for (i64 serial : Words(source.searching.begin(), source.searching.end())) {
        const RequestPtr request = live_.at(serial);
        check_hint(*request, source);
        if (request->searches_all || request->hint == route->spec.group) follow(*request, route);
        const i64 num_wanted = request->searches_all ? source.num_groups : 1;
        if (length(request->routed) >= num_wanted) source.searching.erase(serial);
    }
}

void RecvStateMachine::drop_route(const std::string& instance, i64 group) {
    if (Source* source = lookup(sources_, instance)) source->routes.erase(group);
}

void RecvStateMachine::fail_entry(const std::string& instance, const std::string& entry, i64 last_serial,
                                  const Fault& why, const Words& reachable) {
    const Source* source = lookup(sources_, instance);
    if (!source) return;
    for (i64 serial : Words(source->searching.begin(), source->searching.end())) {
        const RequestPtr request = live_.at(serial);
        if (request->name.entry != entry || serial > last_serial) continue;
        for (ConnectionId sender : reachable) environment_.send(sender, Abort{request->name.id, why});
        request->broken[kUnreachableEntry] = why;
        fail(*request, why);
    }
}

double RecvStateMachine::retire(const std::string& instance, double idle_s) {
    const Source* source = lookup(sources_, instance);
    if (!source) return 0;
    const double left_s = source->num_requests ? idle_s : source->used_at + idle_s - environment_.now();
    if (source->num_requests || left_s > 0) return std::max(left_s, 1e-9);
    sources_.erase(instance);
    return 0;
}

void RecvStateMachine::search(Request& request) {
    Source& source = sources_.at(request.name.instance);
    check_hint(request, source);
    const i64 first = request.searches_all ? 0 : *request.hint;
    const i64 stop = request.searches_all ? source.num_groups : first + 1;
    Words missing;
    for (i64 group = first; group < stop && !request.ended; group++) {
        if (const RoutePtr* route = lookup(source.routes, group)) {
            follow(request, *route);
        } else if (!request.routed.count(group)) {
            missing.push_back(group);
        }
    }
    if (request.ended || (missing.empty() && source.num_groups)) return;
    source.searching.insert(request.serial);
    environment_.emit(event::NeedRoutes{request.name.instance, request.name.entry, request.serial, std::move(missing)});
}

void RecvStateMachine::check_hint(Request& request, const Source& source) {
    if (!request.hint || !source.num_groups || *request.hint < source.num_groups) return;
    environment_.emit(event::Log{
        event::Log::kWarning, text("request '", request.name.id, "': source_dp_rank ", *request.hint, " is not one of ",
                                   source.num_groups, " DP groups", request.transfer->origin())});
    request.hint.reset();
    request.searches_all = true;
}

void RecvStateMachine::follow(Request& request, const RoutePtr& route) {
    if (!request.routed.insert(route->spec.group).second) return;
    for (Route::Member& member : route->members) {
        Leg& leg = request.legs[member.sender->id];
        leg.route = route;
        leg.member = &member;
        ask(request, member.sender->id, leg);
    }
    if (route->spec.fault) break_route(request, *route, *route->spec.fault);
}

// The request fails only if no other DP group can be the one that holds it.
void RecvStateMachine::break_route(Request& request, const Route& route, const Fault& why) {
    request.broken.emplace(route.spec.group, why);
    if (request.route || length(request.broken) >= route.spec.num_groups || request.hint == route.spec.group) {
        fail(request, why);
    }
}

// Any DP group may hold a request that failed before its first offer, so all the instance's ranks must hear of it.
void RecvStateMachine::abort_elsewhere(const Request& request, const Fault& why) {
    const Source& source = sources_.at(request.name.instance);
    std::vector<std::string> told;
    for (const auto& [sender, leg] : request.legs) told.push_back(leg.member->sender->name);
    for (const auto& [group, route] : source.routes) {
        for (const Route::Member& member : route->members) {
            if (request.legs.count(member.sender->id)) continue;
            environment_.send(member.sender->id, Abort{request.name.id, why});
            told.push_back(member.sender->name);
        }
    }
    const bool all_told = source.num_groups && length(source.routes) == source.num_groups;
    if (all_told || request.broken.count(kUnreachableEntry)) return;
    const RequestName& name = request.name;
    environment_.emit(event::NeedAborts{name.instance, name.entry, name.id, why, std::move(told)});
}

}  // namespace kvferry
