// C functions that call Python ones. Unlike ctypes' callbacks, they let an exception through, as
// the Cython functions that they replace do.
#include <utility>

extern "C" {  // from Python's stable ABI, so that its headers aren't needed
struct PyObject;
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
long PyLong_AsLong(PyObject*);
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
int PyGILState_Ensure();
void PyGILState_Release(int);
}

namespace {

struct Target { PyObject* function; bool returns_object; long on_error; };
constexpr int CAPACITY = 64;
Target targets[CAPACITY];
PyObject* retired;  // None, once Python is shutting down

// Every argument that we need is one machine word, and none of the functions has over eleven.
// Python drops the words that the caller didn't pass.
template <int I>
long trampoline(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j,
                long k) {
  int lock = PyGILState_Ensure();
  if (retired) {
    Py_IncRef(retired);
    PyGILState_Release(lock);
    return targets[I].returns_object ? (long)retired : 0;
  }
  PyObject* result =
      PyObject_CallFunction(targets[I].function, "lllllllllll", a, b, c, d, e, f, g, h, i, j, k);
  long word = (long)result;
  if (!targets[I].returns_object) {
    word = result ? PyLong_AsLong(result) : targets[I].on_error;
    Py_DecRef(result);
  }
  PyGILState_Release(lock);
  return word;
}

template <int... I>
void* address(int index, std::integer_sequence<int, I...>) {
  void* addresses[] = {(void*)trampoline<I>...};
  return addresses[index];
}

}  // namespace

// CuPy frees memory until the very end, when the Python functions are already half dismantled.
extern "C" void retire(PyObject* none) { retired = none; }

// Returns the address of a C function that calls `function`, or null if none is left.
extern "C" void* trampoline_to(PyObject* function, bool returns_object, long on_error) {
  static int used;
  if (used == CAPACITY) return nullptr;
  Py_IncRef(function);
  targets[used] = {function, returns_object, on_error};
  return address(used++, std::make_integer_sequence<int, CAPACITY>{});
}
