// kvferry.native._native. _native.pyi describes it.
//
// A quick command keeps the GIL, since a busy engine would take milliseconds to give it back. The core never takes
// the GIL, so waiting for its lock cannot deadlock.
#include "binding/call.h"
#include "binding/poll_list.h"
#include "core.h"

namespace kvferry::binding {
namespace {

constexpr double kSignalLookS = 0.1;  // a signal that another thread took does not end this one's sleep
constexpr double kCancelLookS = 200e-6;

PyTypeObject* handle_type = nullptr;

// The base of kvferry.Transfer.
struct Handle {
    std::shared_ptr<Core> core;
    TransferPtr transfer;

    static Handle& of(const Object& object) {
        if (PyObject_TypeCheck(object.get(), handle_type)) return Box<Handle>::of(object.get());
        throw std::invalid_argument("expected a Transfer");
    }

    const TransferPtr& posted() const {
        if (!transfer) throw fault("UsageError", "a Transfer is made by send() or receive()");
        return transfer;
    }

    const Transfer& ended() const {
        if (posted()->status == kPending) throw std::logic_error("the transfer has not ended");
        return *transfer;
    }

    i64 state() const {
        const int status = posted()->status;
        if (status != kPending) transfer->seen = true;
        return status;
    }

    i64 number() const { return posted()->number; }
    MaybeFault error() const { return ended().fault; }
    Stats stats() const { return ended().stats; }
    std::vector<std::pair<i64, Blob>> aux() const { return ended().aux; }
    std::vector<BufferName> skipped() const { return ended().skipped; }

    void wait(double seconds) {
        const double deadline = monotonic() + seconds;
        for (bool first = true; state() == kPending && monotonic() < deadline; first = false) {
            {
                const WithoutGil without_gil;
                core->wait(*transfer, std::min(deadline - monotonic(), kSignalLookS), first);
            }
            check(PyErr_CheckSignals());
        }
    }

    void cancel() {
        if (posted()->status != kPending || core->is_forked()) return;
        core->cancel(transfer);
        while (transfer->status == kPending && !transfer->lingers) {
            const WithoutGil without_gil;
            sleep_until_ended(*transfer, kCancelLookS);
        }
    }

    void advance(Advance change, std::optional<After> after) { core->advance(posted(), std::move(change), after); }
    void pass_fence(FenceId fence, MaybeFault failure) { core->pass_fence(posted(), fence, std::move(failure)); }
    bool await() { return core->await(posted()); }
};

struct CoreHolder {
    std::shared_ptr<Core> core;
    std::unique_ptr<PollList> poll_list;
    std::vector<Event> events;  // taken from the core, and kept until Python has them

    Core& started() const {
        if (!core) throw std::logic_error("the core has not started");
        return *core;
    }

    void start(CoreSettings settings) {
        poll_list = std::make_unique<PollList>(2 * settings.endpoint.max_transfers);
        core.reset(new Core(std::move(settings)), [](Core* made) {
            if (!made->is_forked()) delete made;
        });
    }

    void send(Object transfer, std::string id, Terms terms, Tables tables, Blob aux, bool streaming,
              std::optional<After> after, std::optional<Notes> notes) {
        post(std::move(transfer), [&] {
            return core->send(std::move(id), std::move(terms), std::move(tables), std::move(aux), streaming, after,
                              std::move(notes));
        });
    }

    void receive(Object transfer, RequestName name, Wanted wanted, std::optional<i64> hint, std::optional<After> after,
                 std::optional<Notes> notes) {
        post(std::move(transfer),
             [&] { return core->receive(std::move(name), std::move(wanted), hint, after, std::move(notes)); });
    }

    template <typename Work>
    void post(Object transfer, Work work) {
        const PollList::Dropped dropped = poll_list->collect(started().take_ended());
        Handle& handle = Handle::of(transfer);
        handle.core = core;
        handle.transfer = work();
        poll_list->add(handle.transfer->number, std::move(transfer));
    }

    // Its caller got an exception in place of the transfer, so it is cancelled and never listed.
    void abandon(Object transfer) {
        Handle& handle = Handle::of(transfer);
        if (!handle.transfer) return;
        const Object unlisted = poll_list->remove(handle.number());
        handle.cancel();
    }

    i64 poll(Object list) {
        const PollList::Dropped dropped = poll_list->collect(started().take_ended());
        return poll_list->drain(list.get());
    }

    void unpoll(std::vector<Object> transfers) { poll_list->restore(std::move(transfers)); }

    Object take_events() {
        if (events.empty()) events = started().take_events();
        Object list = to_python(events);
        events.clear();
        return list;
    }

    i64 take_slot(i64 ring, bool holds_any) {
        return started().with_endpoint([&](Endpoint& endpoint) { return endpoint.ring(ring).try_acquire(holds_any); });
    }

    void give_slot(i64 ring, i64 address) {
        started().with_endpoint([&](Endpoint& endpoint) { endpoint.ring(ring).release(address); });
    }

    i64 slots_in_use(i64 ring) {
        return started().with_endpoint([&](Endpoint& endpoint) { return endpoint.ring(ring).slots_in_use(); });
    }

    void stop() {
        Core& running = started();
        const WithoutGil without_gil;
        running.stop();
    }

    static int traverse(PyObject* self, visitproc visit, void* arg) {
        Py_VISIT(Py_TYPE(self));
        const auto& list = Box<CoreHolder>::of(self).poll_list;
        return list ? list->traverse(visit, arg) : 0;
    }
};

struct LaneHolder {
    std::optional<Lane> lane;

    void start(LaneSpec spec) { lane.emplace(std::move(spec)); }

    // The parts, their bytes and their fragments.
    Object plan(Words src_slots, Words dst_slots, TokenRange range, Selection selection) {
        std::vector<Part> parts;
        lane.value().plan(src_slots, dst_slots, range, selection, parts);
        const Plan whole(std::move(parts));
        return binding::make_tuple(whole.parts, whole.nbytes, whole.num_fragments);
    }
};

}  // namespace

template <>
struct Reach<Core> {
    template <typename Work>
    static decltype(auto) with(PyObject* self, Work work) {
        return work(Box<CoreHolder>::of(self).started());
    }
};

template <>
struct Reach<Endpoint> {
    template <typename Work>
    static decltype(auto) with(PyObject* self, Work work) {
        return Box<CoreHolder>::of(self).started().with_endpoint(work);
    }
};

template <>
struct Reach<SendStateMachine> {
    template <typename Work>
    static decltype(auto) with(PyObject* self, Work work) {
        return Reach<Endpoint>::with(self, [&](Endpoint& endpoint) { return work(endpoint.sender()); });
    }
};

template <>
struct Reach<RecvStateMachine> {
    template <typename Work>
    static decltype(auto) with(PyObject* self, Work work) {
        return Reach<Endpoint>::with(self, [&](Endpoint& endpoint) { return work(endpoint.receiver()); });
    }
};

namespace {

PyMethodDef handle_methods[] = {
    method<&Handle::state>("_state"),     method<&Handle::number>("_number"),
    method<&Handle::error>("_fault"),     method<&Handle::stats>("_stats"),
    method<&Handle::aux>("_aux"),         method<&Handle::skipped>("_skipped"),
    method<&Handle::wait>("_wait"),       method<&Handle::cancel>("_cancel"),
    method<&Handle::advance>("_advance"), method<&Handle::pass_fence>("_pass_fence"),
    method<&Handle::await>("_await"),     {},
};

PyMethodDef core_methods[] = {
    method<&CoreHolder::start>("start"),
    method<&CoreHolder::send>("send"),
    method<&CoreHolder::receive>("receive"),
    method<&CoreHolder::abandon>("abandon"),
    method<&CoreHolder::poll>("poll"),
    method<&CoreHolder::unpoll>("unpoll"),
    method<&CoreHolder::take_slot>("take_slot"),
    method<&CoreHolder::give_slot>("give_slot"),
    method<&CoreHolder::slots_in_use>("slots_in_use"),
    method<&CoreHolder::stop>("stop"),
    method<&Core::expect_receive>("expect_receive"),
    method<&Core::hold>("hold"),
    method<&Core::decline>("decline"),
    method<&Core::drain>("drain"),
    method<&Core::receivers_waiting>("receivers_waiting"),
    method<&Core::metrics>("metrics"),
    method<&Core::in_flight>("in_flight"),
    method<&Core::add_stream>("add_stream"),
    method<&Core::attach_stream>("attach_stream"),
    method<&Core::add_plugin>("add_plugin"),
    method<&Core::end_plugin_job>("end_plugin_job"),
    method<&Core::add_nixl_reader>("add_nixl_reader"),
    method<&Core::add_nixl_mail_inlet>("add_nixl_mail_inlet"),
    method<&Core::add_nixl_mail_outlet>("add_nixl_mail_outlet"),
    method<&Core::start_copy>("start_copy"),
    method<&Core::cancel_copy>("cancel_copy"),
    method<&Core::is_copying>("is_copying"),
    method<&Core::adopt>("adopt"),
    method<&Core::tell>("tell"),
    method<&Core::hang_up>("hang_up"),
    method<&Core::add_receiver>("add_receiver"),
    method<&Core::add_sender>("add_sender"),
    method<&Core::rename>("rename"),
    method<&Core::event_fd>("event_fd"),
    method<&CoreHolder::take_events>("take_events"),
    method<&Core::close>("close"),
    method<&Endpoint::close_mover>("close_mover"),
    method<&Endpoint::add_ring>("add_ring"),
    method<&Endpoint::set_outlet>("set_outlet"),
    method<&Endpoint::open_link>("open_link"),
    method<&Endpoint::add_route>("add_route"),
    method<&Endpoint::send_abort>("send_abort"),
    method<&Endpoint::describe>("describe"),
    method<&SendStateMachine::refuse_all>("refuse_sends"),
    method<&RecvStateMachine::drop_route>("drop_route"),
    method<&RecvStateMachine::fail_entry>("fail_entry"),
    method<&RecvStateMachine::planned>("planned"),
    method<&RecvStateMachine::retire>("retire"),
    {},
};

PyMethodDef lane_methods[] = {
    method<&LaneHolder::start>("start"),
    method<&LaneHolder::plan>("plan"),
    {},
};

template <typename Value>
PyTypeObject* add_type(PyObject* module, const char* name, PyMethodDef* methods, traverseproc traverse = nullptr) {
    PyType_Slot slots[] = {
        {Py_tp_new, reinterpret_cast<void*>(Box<Value>::create)},
        {Py_tp_dealloc, reinterpret_cast<void*>(Box<Value>::destroy)},
        {Py_tp_methods, methods},
        {traverse ? Py_tp_traverse : 0, reinterpret_cast<void*>(traverse)},
        {},
    };
    const unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | (traverse ? Py_TPFLAGS_HAVE_GC : 0);
    PyType_Spec spec{name, sizeof(Box<Value>), 0, flags, slots};
    auto* type = reinterpret_cast<PyTypeObject*>(Object(PyType_FromSpec(&spec)).release());
    check(PyModule_AddType(module, type));
    return type;
}

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace kvferry::binding

PyMODINIT_FUNC PyInit__native() {
    using namespace kvferry::binding;
    return guarded([] {
        Object module(PyModule_Create(&definition));
        handle_type = add_type<Handle>(module.get(), "kvferry.native._native.Handle", handle_methods);
        add_type<CoreHolder>(module.get(), "kvferry.native._native.Core", core_methods, CoreHolder::traverse);
        add_type<LaneHolder>(module.get(), "kvferry.native._native.Lane", lane_methods);
        return module;
    });
}
