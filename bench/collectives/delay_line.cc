// Stands in for netem, which many kernels lack: makes a TUN device, and gives each packet that is
// routed to it back to the kernel some time later. Prints a line when the device is there.
//
//   delay_line --device=NAME --microseconds=N

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <deque>
#include <iostream>
#include <string>
#include <vector>

#include "rank_program.h"

namespace muster::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kLargestPacket = (64 << 10) + 256;  // With the offload header.
constexpr std::size_t kCapacity = 256 << 20;
constexpr int kReadsInARow = 16;

int OpenDevice(const std::string& name) {
  ifreq request = {};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  // With offloads a packet is up to 64 KiB, so one processor carries several Gbit/s.
  request.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR;
  const int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (device < 0 || ioctl(device, TUNSETIFF, &request) != 0 ||
      ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0) {
    Fail("cannot make a TUN device; that needs root and /dev/net/tun");
  }
  return device;
}

class DelayLine {
 public:
  DelayLine(int device, Clock::duration delay) : device_(device), delay_(delay) {}

  [[noreturn]] void Run() {
    for (;;) {
      for (int reads = 0; reads < kReadsInARow && HasRoom(); ++reads) {
        if (!Take()) break;
      }
      while (!packets_.empty() && packets_.front().due <= Clock::now()) GiveBack();
      Wait();
    }
  }

 private:
  struct Packet {
    Clock::time_point due;
    std::size_t begin;
    std::size_t size;
  };

  // Packets lie end to end in a ring. When it is full, the device's own queue fills and drops.
  bool HasRoom() const {
    if (packets_.empty()) return true;
    const std::size_t oldest = packets_.front().begin;
    return oldest < next_ || oldest >= next_ + kLargestPacket;
  }

  bool Take() {
    if (packets_.empty()) next_ = 0;
    const ssize_t size = read(device_, &ring_[next_], kLargestPacket);
    if (size < 0 && errno != EAGAIN) Fail("the TUN device is gone");
    if (size <= 0) return false;
    packets_.push_back({Clock::now() + delay_, next_, static_cast<std::size_t>(size)});
    next_ += size;
    if (next_ + kLargestPacket > ring_.size()) next_ = 0;
    return true;
  }

  void GiveBack() {
    const Packet& packet = packets_.front();
    if (write(device_, &ring_[packet.begin], packet.size) < 0) Fail("a packet was refused");
    packets_.pop_front();
  }

  void Wait() const {
    using std::chrono::nanoseconds;
    const nanoseconds left = packets_.empty() ? delay_ : packets_.front().due - Clock::now();
    const timespec timeout = {.tv_nsec = std::clamp<long>(left.count(), 0, 999'999'999)};
    pollfd readable = {.fd = HasRoom() ? device_ : -1, .events = POLLIN};
    ppoll(&readable, 1, &timeout, nullptr);
  }

  int device_;
  Clock::duration delay_;
  std::vector<std::byte> ring_ = std::vector<std::byte>(kCapacity);
  std::size_t next_ = 0;
  std::deque<Packet> packets_;
};

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) {
  const muster::bench::Arguments arguments(argc, argv);
  muster::bench::DelayLine line(muster::bench::OpenDevice(arguments.Text("--device")),
                                std::chrono::microseconds(arguments.Number("--microseconds")));
  std::cout << "ready\n" << std::flush;
  line.Run();
}
