/* Unary gRPC calls over a persistent Unix socket, without threads, signals or blocking past a deadline. */
#ifndef HPCPOWER_GRPC_CLIENT_H
#define HPCPOWER_GRPC_CLIENT_H

#include <nghttp2/nghttp2.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/un.h>

enum { GRPC_PREFIX_BYTES = 5, GRPC_MAX_REQUEST_BYTES = 24 * 1024, GRPC_MAX_REPLY_BYTES = 4096 };

struct grpc_call {
    int32_t stream;
    size_t request_sent;
    size_t reply_size;
    int status; /* -1 until the trailers arrive */
    bool closed;
};

struct grpc_client {
    struct sockaddr_un address;
    int fd;
    nghttp2_session *session; /* NULL while disconnected */
    bool going_away;
    struct grpc_call call;
    size_t request_size;
    size_t output_size;
    char error[96];
    uint8_t reply[GRPC_MAX_REPLY_BYTES]; /* the response's body, prefix included */
    uint8_t request[GRPC_PREFIX_BYTES + GRPC_MAX_REQUEST_BYTES];
    uint8_t output[GRPC_MAX_REQUEST_BYTES + 1024]; /* gathers frames, so that a call is one write */
};

double monotonic_s(void);

/* False if the path cannot be a socket's. Connects at the first call. */
bool grpc_client_init(struct grpc_client *client, const char *path);
void grpc_client_close(struct grpc_client *client);

/* Where to write the next call's message of `size` bytes; NULL if that is too large. */
uint8_t *grpc_client_message(struct grpc_client *client, size_t size);

/* Returns by `deadline_s` on the monotonic clock, with either `reply` and `call.reply_size`, or `error`. */
bool grpc_client_call(struct grpc_client *client, const char *method, double deadline_s);

#endif
