/* The null GPU's node is offline. An attempt to leave it is logged, and fails as it would there. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

void null_cuda_note(const char *text);


static int is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == 127;
    if (address->sa_family != AF_INET6) return 1;
    const struct in6_addr *ip = &((const struct sockaddr_in6 *)address)->sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(ip) || (IN6_IS_ADDR_V4MAPPED(ip) && ip->s6_addr[12] == 127);
}

int connect(int socket, const struct sockaddr *address, socklen_t size) {
    if (is_loopback(address))
        return ((typeof(&connect))dlsym(RTLD_NEXT, "connect"))(socket, address, size);
    null_cuda_note("network connect");
    errno = ENETUNREACH;
    return -1;
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    char own[256];
    struct in6_addr ip;
    gethostname(own, sizeof own);
    if (!name || !strcmp(name, "localhost") || !strcmp(name, own) ||
        inet_pton(AF_INET, name, &ip) || inet_pton(AF_INET6, name, &ip))
        return ((typeof(&getaddrinfo))dlsym(RTLD_NEXT, "getaddrinfo"))(name, service, hints, found);
    char line[300];
    snprintf(line, sizeof line, "network lookup %s", name);
    null_cuda_note(line);
    return EAI_AGAIN;
}
