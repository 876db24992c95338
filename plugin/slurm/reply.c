#include "reply.h"

#include <arpa/inet.h>
#include <string.h>

#include "grpc_client.h"
#include "submit.pb-c.h"

bool reply_decode(const uint8_t *body, size_t size, struct reply *reply) {
    if (size < GRPC_PREFIX_BYTES || body[0] != 0)
        return false;
    uint32_t length;
    memcpy(&length, body + 1, sizeof length);
    size -= GRPC_PREFIX_BYTES;
    if (ntohl(length) != size)
        return false;
    Hpcpower__V1__Annotation *message = hpcpower__v1__annotation__unpack(NULL, size, body + GRPC_PREFIX_BYTES);
    if (!message)
        return false;

    size_t note_size = strlen(message->note) + 1, prefer_size = strlen(message->prefer) + 1;
    bool fits = note_size <= sizeof reply->note && prefer_size <= sizeof reply->prefer;
    if (fits) {
        memcpy(reply->note, message->note, note_size);
        memcpy(reply->prefer, message->prefer, prefer_size);
        reply->reserve_w = message->reserve_w;
        reply->min_node_w = message->min_node_w;
        reply->avg_node_w = message->avg_node_w;
        reply->max_node_w = message->max_node_w;
        reply->upper_node_w = message->upper_node_w;
    }
    hpcpower__v1__annotation__free_unpacked(message, NULL);
    return fits;
}
