// Values to and from Python, on the limited API. A struct is a sequence of its fields. All of it needs the GIL.
#pragma once

#include <Python.h>

#include <cstring>
#include <map>
#include <variant>

#include "common.h"

namespace kvferry::binding {

// Python's error indicator is set.
struct PythonError {};

// Owns one reference.
class Object {
public:
    Object() = default;

    // Takes the result of a call that gives a new reference. Throws PythonError if that failed.
    explicit Object(PyObject* fresh) : object_(fresh) {
        if (!fresh) throw PythonError();
    }
    Object(Object&& other) noexcept : object_(other.release()) {}
    Object& operator=(Object&& other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }
    ~Object() { Py_XDECREF(object_); }

    static Object borrow(PyObject* object) { return Object(Py_XNewRef(object)); }
    PyObject* get() const { return object_; }
    PyObject* release() { return std::exchange(object_, nullptr); }

private:
    PyObject* object_ = nullptr;
};

inline void check(int status) {
    if (status < 0) throw PythonError();
}

// Lets other Python threads run while it lives.
class WithoutGil {
public:
    WithoutGil() : state_(PyEval_SaveThread()) {}
    WithoutGil(const WithoutGil&) = delete;

    // While Python exits, taking the GIL ends a daemon thread by unwinding it.
    ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }

private:
    PyThreadState* state_;
};

template <typename T, typename = void>
struct Convert;

template <typename T>
T from_python(PyObject* object) {
    return Convert<T>::from(object);
}

template <typename T>
Object to_python(const T& value) {
    return Convert<T>::to(value);
}

template <typename... Items>
Object make_tuple(const Items&... items) {
    Object tuple(PyTuple_New(sizeof...(Items)));
    [[maybe_unused]] Py_ssize_t n = 0;
    (check(PyTuple_SetItem(tuple.get(), n++, to_python(items).release())), ...);
    return tuple;
}

template <typename... Items>
void read_tuple(PyObject* object, Items&... items) {
    const Object tuple(PySequence_Tuple(object));
    if (PyTuple_Size(tuple.get()) != sizeof...(Items)) {
        PyErr_Format(PyExc_TypeError, "expected %d fields, not %R", static_cast<int>(sizeof...(Items)), object);
        throw PythonError();
    }
    Py_ssize_t n = 0;
    ((items = from_python<Items>(PyTuple_GetItem(tuple.get(), n++))), ...);
}

template <typename Items>
Object make_list(const Items& items) {
    Object list(PyList_New(0));
    for (const auto& item : items) check(PyList_Append(list.get(), to_python(item).get()));
    return list;
}

template <typename Number>
Number checked_number(Number number) {
    if (number == -1 && PyErr_Occurred()) throw PythonError();
    return number;
}

template <>
struct Convert<bool> {
    static bool from(PyObject* object) { return checked_number(PyObject_IsTrue(object)); }
    static Object to(bool value) { return Object(PyBool_FromLong(value)); }
};

template <>
struct Convert<i64> {
    static i64 from(PyObject* object) { return checked_number(PyLong_AsLongLong(object)); }
    static Object to(i64 value) { return Object(PyLong_FromLongLong(value)); }
};

template <>
struct Convert<double> {
    static double from(PyObject* object) { return checked_number(PyFloat_AsDouble(object)); }
    static Object to(double value) { return Object(PyFloat_FromDouble(value)); }
};

// A peer's text need not be UTF-8.
template <>
struct Convert<std::string> {
    static std::string from(PyObject* object) {
        Py_ssize_t size = 0;
        const char* data = PyUnicode_AsUTF8AndSize(object, &size);
        if (!data) throw PythonError();
        return {data, static_cast<size_t>(size)};
    }
    static Object to(const std::string& value) {
        return Object(PyUnicode_DecodeUTF8(value.data(), length(value), "replace"));
    }
};

template <>
struct Convert<Blob> {
    static Blob from(PyObject* object) {
        char* data = nullptr;
        Py_ssize_t size = 0;
        check(PyBytes_AsStringAndSize(object, &data, &size));
        return {{data, static_cast<size_t>(size)}};
    }
    static Object to(const Blob& value) {
        return Object(PyBytes_FromStringAndSize(value.data.data(), length(value.data)));
    }
};

template <typename Item>
struct Convert<std::vector<Item>> {
    static std::vector<Item> from(PyObject* object) {
        const Object tuple(PySequence_Tuple(object));
        std::vector<Item> items(PyTuple_Size(tuple.get()));
        for (i64 n = 0; n < length(items); n++) items[n] = from_python<Item>(PyTuple_GetItem(tuple.get(), n));
        return items;
    }
    static Object to(const std::vector<Item>& items) { return make_list(items); }
};

// Reads a flat array of integers in place. numpy's own conversion would let go of the GIL.
class IntegerArray {
public:
    explicit IntegerArray(PyObject* object) {
        if (PyObject_CheckBuffer(object) && PyObject_GetBuffer(object, &view_, PyBUF_RECORDS_RO) < 0) PyErr_Clear();
    }
    IntegerArray(const IntegerArray&) = delete;
    ~IntegerArray() { PyBuffer_Release(&view_); }

    // Nothing if the object is no such array, or a number is too large.
    std::optional<Words> read() const {
        if (!view_.obj || view_.ndim != 1 || !view_.strides || !view_.format) return std::nullopt;
        const std::string_view code = view_.format + std::strspn(view_.format, "@=^<");
        if (code.size() != 1 || !contains(std::string_view("bhilqBHILQ"), code[0])) return std::nullopt;
        if (view_.itemsize == 1) return read_as<std::int8_t>(code[0]);
        if (view_.itemsize == 2) return read_as<std::int16_t>(code[0]);
        if (view_.itemsize == 4) return read_as<std::int32_t>(code[0]);
        return read_as<i64>(code[0]);
    }

private:
    template <typename Signed>
    std::optional<Words> read_as(char code) const {
        if (code >= 'a') return widened<Signed>();
        Words words = widened<std::make_unsigned_t<Signed>>();
        if (std::any_of(words.begin(), words.end(), [](i64 word) { return word < 0; })) return std::nullopt;
        return words;
    }

    template <typename Number>
    Words widened() const {
        Words words(view_.shape[0]);
        const char* item = static_cast<const char*>(view_.buf);
        const i64 stride = view_.strides[0];
        for (i64& word : words) {
            Number number;
            std::memcpy(&number, item, sizeof number);  // it need not be aligned
            word = static_cast<i64>(number);
            item += stride;
        }
        return words;
    }

    Py_buffer view_{};
};

// From the bytes of an int64 array, or any array or sequence of whole numbers. To such bytes.
template <>
struct Convert<Words> {
    static Words from(PyObject* object) {
        if (PyBytes_CheckExact(object)) {
            Words words(PyBytes_Size(object) / sizeof(i64));
            if (!words.empty()) std::memcpy(words.data(), PyBytes_AsString(object), words.size() * sizeof(i64));
            return words;
        }
        if (std::optional<Words> words = IntegerArray(object).read()) return std::move(*words);
        const Object list = PyList_CheckExact(object) ? Object::borrow(object) : Object(PySequence_List(object));
        Words words(PyList_Size(list.get()));
        for (i64 n = 0; n < length(words); n++) {
            PyObject* item = PyList_GetItem(list.get(), n);
            const bool is_plain = item && PyLong_CheckExact(item);  // any other's `__index__` may change the list
            words[n] = is_plain ? from_python<i64>(item) : from_python<i64>(Object::borrow(item).get());
        }
        return words;
    }
    static Object to(const Words& words) {
        return Object(
            PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), length(words) * sizeof(i64)));
    }
};

template <typename Key, typename Value>
struct Convert<std::map<Key, Value>> {
    static Object to(const std::map<Key, Value>& items) { return make_list(items); }
};

template <typename Value>
struct Convert<std::optional<Value>> {
    static std::optional<Value> from(PyObject* object) {
        if (object == Py_None) return std::nullopt;
        return from_python<Value>(object);
    }
    static Object to(const std::optional<Value>& value) { return value ? to_python(*value) : Object::borrow(Py_None); }
};

template <typename First, typename Second>
struct Convert<std::pair<First, Second>> {
    static std::pair<First, Second> from(PyObject* object) {
        std::pair<First, Second> pair;
        read_tuple(object, pair.first, pair.second);
        return pair;
    }
    static Object to(const std::pair<First, Second>& pair) { return binding::make_tuple(pair.first, pair.second); }
};

// As (index, value).
template <typename... Choices>
struct Convert<std::variant<Choices...>> {
    static Object to(const std::variant<Choices...>& value) {
        const auto index = static_cast<i64>(value.index());
        return std::visit([&](const auto& chosen) { return binding::make_tuple(index, chosen); }, value);
    }
};

template <typename Struct>
struct Convert<Struct, std::void_t<decltype(std::declval<Struct>().fields())>> {
    static Struct from(PyObject* object) {
        Struct value;
        std::apply([&](auto&... fields) { read_tuple(object, fields...); }, value.fields());
        return value;
    }
    static Object to(const Struct& value) {
        return std::apply([](const auto&... fields) { return binding::make_tuple(fields...); }, value.fields());
    }
};

}  // namespace kvferry::binding
