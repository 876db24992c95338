#include "grpc_client.h"

#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

double monotonic_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Keeps the first cause, which explains the ones that follow. */
static bool fail(struct grpc_client *client, const char *what, const char *why) {
    if (!client->error[0])
        snprintf(client->error, sizeof client->error, "%s: %s", what, why);
    return false;
}

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static ssize_t on_send(nghttp2_session *session, const uint8_t *data, size_t size, int flags, void *user) {
    struct grpc_client *client = user;
    (void)session, (void)flags;
    size = smaller(size, sizeof client->output - client->output_size);
    memcpy(client->output + client->output_size, data, size);
    client->output_size += size;
    return size ? (ssize_t)size : NGHTTP2_ERR_WOULDBLOCK;
}

static ssize_t on_read_request(nghttp2_session *session, int32_t stream, uint8_t *out, size_t size, uint32_t *flags,
                               nghttp2_data_source *source, void *user) {
    struct grpc_client *client = user;
    (void)session, (void)stream, (void)flags, (void)source;
    size = smaller(size, client->request_size - client->request_sent);
    memcpy(out, client->request + client->request_sent, size);
    client->request_sent += size;
    return size ? (ssize_t)size : NGHTTP2_ERR_DEFERRED;
}

static int on_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name, size_t name_size,
                     const uint8_t *value, size_t value_size, uint8_t flags, void *user) {
    struct grpc_client *client = user;
    (void)session, (void)name_size, (void)flags;
    /* nghttp2 ends both strings with a NUL. */
    if (frame->hd.stream_id != client->stream || strcmp((const char *)name, "grpc-status") != 0)
        return 0;
    if (value_size == 1 && strspn((const char *)value, "0123456789") == 1)
        client->status = value[0] - '0';
    else if (value_size == 2 && strspn((const char *)value, "0123456789") == 2)
        client->status = (value[0] - '0') * 10 + (value[1] - '0');
    return 0;
}

static int on_data(nghttp2_session *session, uint8_t flags, int32_t stream, const uint8_t *data, size_t size,
                   void *user) {
    struct grpc_client *client = user;
    (void)session, (void)flags;
    if (stream != client->stream)
        return 0;
    if (size > sizeof client->reply - client->reply_size) {
        fail(client, "reply", "too large");
        return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
    memcpy(client->reply + client->reply_size, data, size);
    client->reply_size += size;
    return 0;
}

/* The server ends its half of the stream without waiting for ours. */
static int on_frame(nghttp2_session *session, const nghttp2_frame *frame, void *user) {
    struct grpc_client *client = user;
    (void)session;
    uint8_t type = frame->hd.type;
    if (type == NGHTTP2_GOAWAY)
        client->going_away = true;
    if ((type == NGHTTP2_HEADERS || type == NGHTTP2_DATA) && frame->hd.flags & NGHTTP2_FLAG_END_STREAM)
        client->ended = true;
    return 0;
}

static int on_stream_close(nghttp2_session *session, int32_t stream, uint32_t code, void *user) {
    struct grpc_client *client = user;
    (void)session, (void)stream, (void)code;
    client->ended = true;
    return 0;
}

bool grpc_client_init(struct grpc_client *client, const char *path, const char *method) {
    memset(client, 0, sizeof *client);
    client->method = method;
    client->fd = -1;
    client->address.sun_family = AF_UNIX;
    size_t length = strlen(path);
    if (length == 0 || length >= sizeof client->address.sun_path)
        return false;
    memcpy(client->address.sun_path, path, length);
    return true;
}

void grpc_client_close(struct grpc_client *client) {
    nghttp2_session_del(client->session);
    if (client->fd >= 0)
        close(client->fd);
    client->session = NULL;
    client->fd = -1;
    client->going_away = client->ended = false;
    client->output_size = 0;
}

static bool connect_session(struct grpc_client *client) {
    /* A Unix socket connects at once, or fails with EAGAIN when the listener's backlog is full. */
    client->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (client->fd < 0 || connect(client->fd, (const struct sockaddr *)&client->address, sizeof client->address) < 0)
        return fail(client, "connect", strerror(errno));

    nghttp2_session_callbacks *callbacks;
    int code = nghttp2_session_callbacks_new(&callbacks);
    if (code)
        return fail(client, "HTTP/2", nghttp2_strerror(code));
    nghttp2_session_callbacks_set_send_callback(callbacks, on_send);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
    nghttp2_session *session;
    code = nghttp2_session_client_new(&session, callbacks, client);
    nghttp2_session_callbacks_del(callbacks);
    if (code)
        return fail(client, "HTTP/2", nghttp2_strerror(code));
    client->session = session;

    const nghttp2_settings_entry no_push = {NGHTTP2_SETTINGS_ENABLE_PUSH, 0};
    code = nghttp2_submit_settings(session, NGHTTP2_FLAG_NONE, &no_push, 1);
    return code == 0 || fail(client, "HTTP/2", nghttp2_strerror(code));
}

/* Writes until the session has no more to say, or the socket is full. */
static bool transmit(struct grpc_client *client) {
    for (;;) {
        int code = nghttp2_session_send(client->session);
        if (code)
            return fail(client, "HTTP/2", nghttp2_strerror(code));
        if (client->output_size == 0)
            return true;
        ssize_t sent = send(client->fd, client->output, client->output_size, MSG_NOSIGNAL);
        if (sent < 0)
            return errno == EAGAIN || errno == EINTR || fail(client, "send", strerror(errno));
        client->output_size -= (size_t)sent;
        memmove(client->output, client->output + sent, client->output_size);
    }
}

/* One read only, so that a peer that never stops talking cannot outlast the deadline. */
static bool receive(struct grpc_client *client) {
    uint8_t input[4096];
    ssize_t size = recv(client->fd, input, sizeof input, 0);
    if (size < 0)
        return errno == EAGAIN || errno == EINTR || fail(client, "receive", strerror(errno));
    if (size == 0)
        return fail(client, "receive", "connection closed");
    ssize_t used = nghttp2_session_mem_recv(client->session, input, (size_t)size);
    return used >= 0 || fail(client, "HTTP/2", nghttp2_strerror((int)used));
}

static bool await(struct grpc_client *client, double deadline_s) {
    double left_s = deadline_s - monotonic_s();
    if (left_s <= 0)
        return fail(client, "call", "deadline exceeded");
    struct timespec timeout = {(time_t)left_s, (long)((left_s - (double)(time_t)left_s) * 1e9)};
    struct pollfd socket_state = {client->fd, client->output_size ? POLLIN | POLLOUT : POLLIN, 0};
    return ppoll(&socket_state, 1, &timeout, NULL) >= 0 || errno == EINTR || fail(client, "poll", strerror(errno));
}

static nghttp2_nv header(const char *name, const char *value) {
    return (nghttp2_nv){(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value), NGHTTP2_NV_FLAG_NONE};
}

static bool open_stream(struct grpc_client *client) {
    const nghttp2_nv headers[] = {
        header(":method", "POST"),
        header(":scheme", "http"),
        header(":path", client->method),
        header(":authority", "localhost"),
        header("content-type", "application/grpc"),
        header("te", "trailers"),
    };
    const nghttp2_data_provider body = {.read_callback = on_read_request};
    client->stream =
        nghttp2_submit_request(client->session, NULL, headers, sizeof headers / sizeof *headers, &body, NULL);
    client->status = -1;
    return client->stream > 0 || fail(client, "HTTP/2", nghttp2_strerror(client->stream));
}

static bool resume_stream(struct grpc_client *client) {
    int code = nghttp2_session_resume_data(client->session, client->stream);
    return code == 0 || fail(client, "HTTP/2", nghttp2_strerror(code));
}

static bool has_reply(const struct grpc_client *client) {
    uint32_t length;
    memcpy(&length, client->reply + 1, sizeof length);
    return client->reply_size >= GRPC_PREFIX_BYTES && client->reply_size - GRPC_PREFIX_BYTES >= ntohl(length);
}

static bool fail_with_status(struct grpc_client *client) {
    char status[16];
    snprintf(status, sizeof status, "%d", client->status);
    return client->status == 0 ? fail(client, "reply", "missing")
                               : fail(client, "gRPC status", client->status < 0 ? "missing" : status);
}

static bool attempt(struct grpc_client *client, double deadline_s) {
    client->error[0] = '\0';
    client->request_sent = client->reply_size = 0;
    bool ready = client->session ? resume_stream(client) : connect_session(client) && open_stream(client);
    if (!ready || !transmit(client))
        return false;
    while (!has_reply(client)) {
        if (client->ended)
            return fail_with_status(client);
        if (!nghttp2_session_want_read(client->session))
            return fail(client, "HTTP/2", "the peer broke the protocol or went away");
        if (!await(client, deadline_s) || !receive(client))
            return false;
        /* A whole answer stands even if the peer has hung up since. */
        if (!transmit(client) && !has_reply(client))
            return false;
    }
    return true;
}

uint8_t *grpc_client_message(struct grpc_client *client, size_t size) {
    if (size > GRPC_MAX_REQUEST_BYTES)
        return NULL;
    uint32_t length = htonl((uint32_t)size);
    client->request[0] = 0; /* not compressed */
    memcpy(client->request + 1, &length, sizeof length);
    client->request_size = GRPC_PREFIX_BYTES + size;
    return client->request + GRPC_PREFIX_BYTES;
}

static bool spent(const struct grpc_client *client) {
    return client->going_away || client->ended;
}

bool grpc_client_call(struct grpc_client *client, double deadline_s) {
    /* Nothing reads the socket between calls: a GOAWAY, a hang-up or a message that answers nothing may be waiting. */
    client->reply_size = 0;
    if (client->session && (!receive(client) || spent(client) || client->reply_size))
        grpc_client_close(client);

    bool reused = client->session != NULL;
    bool answered = attempt(client, deadline_s);
    if (!answered && reused && monotonic_s() < deadline_s) {
        grpc_client_close(client);
        answered = attempt(client, deadline_s);
    }
    /* After a failure the path may lead to a healthier process, and no late answer can be taken for the next. */
    if (!answered || spent(client) || client->request_sent < client->request_size)
        grpc_client_close(client);
    return answered;
}
