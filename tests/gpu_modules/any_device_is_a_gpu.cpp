// Preloaded. The engine's SYCL module refuses to start unless some platform has a GPU, and its attention
// divides by zero on a device with fewer than 16 compute units.
#include <cstdint>
#include <cstdlib>

// Attention refers to a pown of 32 lanes, which the CPU's driver lacks. It is called only for ALiBi.
extern "C" void _Z4pownDv32_fDv32_iS_() { std::abort(); }

namespace sycl {
inline namespace _V1 {
namespace info::device {
struct max_compute_units;
}

namespace detail {
template <typename Param>
struct is_device_info_desc {
    using return_type = uint32_t;
};
template <typename Value>
struct ABINeutralT {
    using type = Value;
};
}  // namespace detail

class device {
  public:
    bool is_gpu() const;

    template <typename Param>
    typename detail::ABINeutralT<typename detail::is_device_info_desc<Param>::return_type>::type
    get_info_impl() const {
        return 16;
    }
};

bool device::is_gpu() const { return true; }
template uint32_t device::get_info_impl<info::device::max_compute_units>() const;

}  // namespace _V1
}  // namespace sycl
