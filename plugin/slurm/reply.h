/* An Annotation from untrusted bytes. The result owns no memory, so a Lua error cannot leak it. */
#ifndef HPCPOWER_REPLY_H
#define HPCPOWER_REPLY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct reply {
    char note[256];
    char prefer[256];
    uint32_t reserve_w;
    double min_node_w, avg_node_w, max_node_w, upper_node_w;
};

/* `body` is exactly one uncompressed gRPC message behind its prefix. */
bool reply_decode(const uint8_t *body, size_t size, struct reply *reply);

#endif
