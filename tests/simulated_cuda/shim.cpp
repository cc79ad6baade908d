// What Python can't do: tell torch's C++ that there is a CUDA device, and change the device that a tensor claims.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

static DeviceIndex current = 0;

// One stream a device, on which all work is always finished.
struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  DeviceIndex deviceCount() const noexcept override { return 8; }
  Device getDevice() const override { return Device(kCUDA, current); }
  Device exchangeDevice(Device) const override { return getDevice(); }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};

namespace at {
struct SimulatedHooks : CUDAHooksInterface {
  SimulatedHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
// The priority puts these in place of the hooks that a CUDA build of torch brings.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, REGISTRY_PREFERRED, SimulatedHooks)
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Only a subclass may name this protected member.
struct Opened : TensorImpl {
  static constexpr auto device = &Opened::device_opt_;
};

extern "C" void set_device(int index) { current = index; }

extern "C" int current_device() { return current; }

// The tensor's memory stays where it is.
extern "C" void relabel(TensorImpl* tensor, bool as_cuda) {
  Device device = as_cuda ? Device(kCUDA, current) : Device(kCPU);
  tensor->_change_backend_component_keys(device);
  tensor->*Opened::device = device;
}
