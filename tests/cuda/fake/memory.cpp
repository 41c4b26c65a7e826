// Allocation, registration and questions about pointers.
#include "capture.h"
#include "devices.h"
#include "regions.h"

#include <cstring>
#include <sys/mman.h>

namespace fake {
namespace {

// The least alignment that CUDA promises, which is all that device memory gets here.
constexpr std::size_t DEVICE_ALIGNMENT = 256;

CUdeviceptr allocate(Kind kind, std::size_t size) {
    Context &context = current();
    refuse_during_capture();
    require(size > 0);
    require(size <= DEVICE_BYTES - counter("live.device"), CUDA_ERROR_OUT_OF_MEMORY);
    if (settings().allocation_drains) kind == Kind::pinned ? drain_all() : drain(context);
    std::size_t lead = kind == Kind::device ? DEVICE_ALIGNMENT : 0;
    CUdeviceptr base = reserve_addresses(lead + size, PAGE) + lead;
    char *contents = kind == Kind::device ? shadow(base) : reinterpret_cast<char *>(base);
    back_with(contents, size);
    std::memset(contents, POISON, size);
    return add_region({kind, base, size, contents, context.device, &context}).base;
}

void release(CUdeviceptr base, Kind kind, CUresult otherwise) {
    current();
    refuse_during_capture();
    auto owner = [&]() -> Context & {
        const Region *region = region_at(base);
        require(region && region->base == base && region->kind == kind, otherwise);
        return *region->context;
    };
    Context &context = owner();
    kind == Kind::pinned || kind == Kind::registered ? drain_all() : drain(context);
    // Again: the wait let other threads in.
    owner();
    remove_region(base);
}

CUdeviceptr device_address(const Region &region, CUdeviceptr address) {
    return region.kind == Kind::registered ? region.twin + (address - region.base) : address;
}

// `region` is null for memory that the driver does not know.
void describe(const Region *region, CUdeviceptr address, int which, void *out) {
    auto put = [&](auto value) { store(static_cast<decltype(value) *>(out), value); };
    bool is_managed = region && region->kind == Kind::managed;
    bool on_host = region && region->is_on_host();
    switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return put(region && region->context ? region->context->handle : nullptr);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return put(unsigned(!region ? 0 : on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE));
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return put(region ? device_address(*region, address) : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return put(on_host || is_managed ? region->contents + (address - region->base) : nullptr);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return put(region ? region->base / PAGE : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return put(unsigned(is_managed));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return put(region ? region->device : -2);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return put(region ? region->base : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return put(region ? region->size : 0);
    default: fail(CUDA_ERROR_INVALID_VALUE, format("attribute %d is not modelled", which));
    }
}

} // namespace
} // namespace fake

using namespace fake;

CUresult cuMemGetInfo_v2(size_t *free, size_t *total) {
    return ENTER([&] {
        current();
        store_if_asked(free, DEVICE_BYTES - counter("live.device"));
        store_if_asked(total, DEVICE_BYTES);
    });
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t size) {
    return ENTER([&] { store(out, allocate(Kind::device, size)); });
}

int fakeCudaAllocateAt(void *address, size_t size) {
    return ENTER([&] {
        Context &context = current();
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
        require(mmap(address, size, PROT_NONE, flags, -1, 0) == address, CUDA_ERROR_OUT_OF_MEMORY);
        char *contents = shadow(reserve_addresses(size, PAGE));
        back_with(contents, size);
        add_region({Kind::device, CUdeviceptr(address), size, contents, context.device, &context});
    });
}

CUresult cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned flags) {
    return ENTER([&] {
        require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
        store(out, allocate(Kind::managed, size));
    });
}

CUresult cuMemFree_v2(CUdeviceptr base) {
    return ENTER([&] {
        const Region *region = region_at(base);
        bool is_managed = region && region->kind == Kind::managed;
        if (base)
            release(base, is_managed ? Kind::managed : Kind::device, CUDA_ERROR_INVALID_VALUE);
    });
}

CUresult cuMemHostAlloc(void **out, size_t size, unsigned flags) {
    return ENTER([&] {
        require(flags < 8);
        store(out, reinterpret_cast<void *>(allocate(Kind::pinned, size)));
    });
}

CUresult cuMemAllocHost_v2(void **out, size_t size) {
    return ENTER([&] { store(out, reinterpret_cast<void *>(allocate(Kind::pinned, size))); });
}

CUresult cuMemFreeHost(void *base) {
    return ENTER([&] {
        if (base) release(CUdeviceptr(base), Kind::pinned, CUDA_ERROR_INVALID_VALUE);
    });
}

CUresult cuMemHostRegister_v2(void *start, size_t size, unsigned flags) {
    return ENTER([&] {
        Context &context = current();
        refuse_during_capture();
        require(start && size > 0 && flags < 16);
        require(attribute(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, context.device),
                CUDA_ERROR_NOT_SUPPORTED);
        drain_all();
        CUdeviceptr base = CUdeviceptr(start), twin = base;
        require(!overlaps_a_region(base, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        char *contents = static_cast<char *>(start);
        if (!attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                       context.device)) {
            twin = reserve_addresses(size + PAGE, PAGE) + base % PAGE;
            add_region({Kind::alias, twin, size, contents, context.device, &context, base});
        }
        add_region({Kind::registered, base, size, contents, context.device, &context, twin});
    });
}

CUresult cuMemHostUnregister(void *start) {
    return ENTER([&] {
        release(CUdeviceptr(start), Kind::registered, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    });
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *out, void *host, unsigned flags) {
    return ENTER([&] {
        current();
        const Region *region = region_at(CUdeviceptr(host));
        require(flags == 0 && region && region->is_on_host());
        store(out, device_address(*region, CUdeviceptr(host)));
    });
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    return ENTER([&] {
        current();
        const Region *region = region_at(address);
        require(region, CUDA_ERROR_NOT_FOUND);
        store_if_asked(base, region->base);
        store_if_asked(size, region->size);
    });
}

CUresult cuPointerGetAttribute(void *out, int which, CUdeviceptr address) {
    return ENTER([&] {
        require(region_at(address));
        describe(region_at(address), address, which, out);
    });
}

CUresult cuPointerGetAttributes(unsigned count, int *which, void **outs, CUdeviceptr address) {
    return ENTER([&] {
        require(count > 0 && which && outs);
        for (unsigned i = 0; i < count; i++)
            describe(region_at(address), address, which[i], outs[i]);
    });
}
