// Turns C++ functions into Python methods, and C++ values into Python objects that own them.
#pragma once

#include <functional>

#include "binding/convert.h"
#include "system.h"

namespace kvferry::binding {

template <>
struct Convert<Object> {
    static Object from(PyObject* object) { return Object::borrow(object); }
    static Object to(const Object& object) { return Object::borrow(object.get()); }
};

// Sets Python's error to the class of kvferry.errors that the fault names.
inline void raise(const Fault& why) {
    try {
        const Object errors(PyImport_ImportModule("kvferry.errors"));
        const Object kind(PyObject_GetAttrString(errors.get(), why.kind.c_str()));
        PyErr_SetObject(kind.get(), to_python(why.text).get());
    } catch (const PythonError&) {
        return;  // that error stands instead
    }
}

// The result of `work`, or null with Python's error set.
template <typename Work>
PyObject* guarded(Work work) {
    prepare_for_exceptions();
    try {
        if constexpr (std::is_void_v<decltype(work())>) {
            work();
            Py_RETURN_NONE;
        } else {
            return to_python(work()).release();
        }
    } catch (const PythonError&) {
    } catch (const Fault& why) {
        raise(why);
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_SystemError, error.what());
    }
    return nullptr;
}

// A Python object that holds one `Value`.
template <typename Value>
struct Box {
    PyObject head;
    Value value;

    static Value& of(PyObject* object) { return reinterpret_cast<Box*>(object)->value; }

    static PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
        PyObject* object = PyType_GenericAlloc(type, 0);
        if (object) new (&of(object)) Value();
        return object;
    }

    static void destroy(PyObject* object) {
        PyTypeObject* type = Py_TYPE(object);
        if (PyType_IS_GC(type)) PyObject_GC_UnTrack(object);
        of(object).~Value();
        reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(object);
        Py_DECREF(type);
    }
};

template <typename Signature>
struct Parameters;

template <typename Result, typename Self, typename... Arguments>
struct Parameters<Result (Self::*)(Arguments...)> {
    using Owner = Self;
    using Values = std::tuple<std::decay_t<Arguments>...>;
};

template <typename Result, typename Self, typename... Arguments>
struct Parameters<Result (Self::*)(Arguments...) const> : Parameters<Result (Self::*)(Arguments...)> {};

template <typename Values, size_t... kIndex>
Values read_arguments([[maybe_unused]] PyObject* const* given, Py_ssize_t count, std::index_sequence<kIndex...>) {
    if (count == sizeof...(kIndex)) return Values{from_python<std::tuple_element_t<kIndex, Values>>(given[kIndex])...};
    PyErr_Format(PyExc_TypeError, "expected %d arguments", static_cast<int>(sizeof...(kIndex)));
    throw PythonError();
}

// Converts the arguments, and calls the member function on what `Reach<Owner>::with` finds behind `self`.
template <typename Owner>
struct Reach {
    template <typename Work>
    static decltype(auto) with(PyObject* self, Work work) {
        return work(Box<Owner>::of(self));
    }
};

template <auto kMethod>
PyObject* call_method(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    using Values = typename Parameters<decltype(kMethod)>::Values;
    using Owner = typename Parameters<decltype(kMethod)>::Owner;
    return guarded([&] {
        auto values = read_arguments<Values>(given, count, std::make_index_sequence<std::tuple_size_v<Values>>());
        return Reach<Owner>::with(self, [&](Owner& owner) {
            return std::apply([&](auto&... each) { return std::invoke(kMethod, owner, std::move(each)...); }, values);
        });
    });
}

template <auto kMethod>
PyMethodDef method(const char* name) {
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_method<kMethod>)), METH_FASTCALL,
            nullptr};
}

}  // namespace kvferry::binding
