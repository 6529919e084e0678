// Preloaded into an RPC server, which gives its memory to whoever connects. It lets in only the address in
// HYBRID_RPC_PEER or, without that, only the processes of its own user on this host.
#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int readings = 3;  // the kernel's table can skip a line while other sockets come and go

bool is_ours(const sockaddr_in& peer, const sockaddr_in& own) {
    FILE* table = std::fopen("/proc/net/tcp", "re");
    bool found = false;
    char line[512];
    while (table && !found && std::fgets(line, sizeof line, table)) {
        unsigned from = 0, from_port = 0, to = 0, to_port = 0, user = 0;
        unsigned long inode = 0;
        const int fields = std::sscanf(line, "%*s %x:%x %x:%x %*s %*s %*s %*s %u %*s %lu", &from, &from_port,
                                       &to, &to_port, &user, &inode);
        // A socket that has been closed has no inode, and is listed as root's.
        found = fields == 6 && from == peer.sin_addr.s_addr && from_port == ntohs(peer.sin_port) &&
                to == own.sin_addr.s_addr && to_port == ntohs(own.sin_port) && inode && user == geteuid();
    }
    if (table) std::fclose(table);
    return found;
}

bool is_welcome(int connection, const sockaddr_in& peer) {
    if (const char* expected = std::getenv("HYBRID_RPC_PEER"))
        return inet_addr(expected) == peer.sin_addr.s_addr;
    sockaddr_in own{};
    socklen_t size = sizeof own;
    if (getsockname(connection, reinterpret_cast<sockaddr*>(&own), &size)) return false;
    for (int reading = 0; reading < readings; reading++) {
        if (is_ours(peer, own)) return true;
    }
    return false;
}

}  // namespace

extern "C" int accept(int listener, sockaddr* address, socklen_t* length) {
    for (;;) {
        sockaddr_storage peer{};
        socklen_t size = sizeof peer;
        const int connection = accept4(listener, reinterpret_cast<sockaddr*>(&peer), &size, 0);
        if (connection < 0) return connection;
        sockaddr_in from{};
        std::memcpy(&from, &peer, sizeof from);
        // The engine listens on IPv4 alone. Any other socket is a driver's own.
        if (peer.ss_family != AF_INET || is_welcome(connection, from)) {
            if (address) std::memcpy(address, &peer, std::min(*length, size));
            if (address) *length = size;
            return connection;
        }
        close(connection);
    }
}
