/* A message and its answer at a time, on one long-lived gRPC stream over a Unix socket.
 * No threads, no signals, and no blocking past a deadline. */
#ifndef HPCPOWER_GRPC_CLIENT_H
#define HPCPOWER_GRPC_CLIENT_H

#include <nghttp2/nghttp2.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/un.h>

enum { GRPC_PREFIX_BYTES = 5, GRPC_MAX_REQUEST_BYTES = 24 * 1024, GRPC_MAX_REPLY_BYTES = 4096 };

struct grpc_client {
    struct sockaddr_un address;
    const char *method;
    int fd;
    nghttp2_session *session; /* NULL while disconnected */
    int32_t stream;           /* a connection has one */
    int status;               /* -1 until the trailers arrive */
    bool ended, going_away;
    size_t request_size, request_sent, reply_size, output_size;
    char error[96];
    uint8_t reply[GRPC_MAX_REPLY_BYTES]; /* prefix included */
    uint8_t request[GRPC_PREFIX_BYTES + GRPC_MAX_REQUEST_BYTES];
    uint8_t output[GRPC_MAX_REQUEST_BYTES + 1024]; /* gathers frames, so that a call is one write */
};

double monotonic_s(void);

/* False if the path cannot be a socket's. Connects at the first call; `method` must outlive the client. */
bool grpc_client_init(struct grpc_client *client, const char *path, const char *method);
void grpc_client_close(struct grpc_client *client);

/* Where to write the next call's message of `size` bytes; NULL if that is too large. */
uint8_t *grpc_client_message(struct grpc_client *client, size_t size);

/* Returns by `deadline_s` on the monotonic clock, with either `reply` and `reply_size`, or `error`. */
bool grpc_client_call(struct grpc_client *client, double deadline_s);

#endif
