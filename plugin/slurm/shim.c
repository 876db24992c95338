/* The Lua module `hpcpower_shim`, for Lua 5.1 to 5.4:
 *
 *   local client = shim.client(socket_path, deadline_ms)
 *   local annotation, why = client:annotate{user = "ada", min_nodes = 2}   -- the fields of submit.proto
 *   client:close()
 *   shim.monotonic_s()
 *   shim.clear_errno()
 *
 * A Lua error unwinds with longjmp, so all memory that outlives a call into Lua belongs to the client's userdata.
 */
#include <errno.h>
#include <lauxlib.h>
#include <lua.h>
#include <string.h>

#include "breaker.h"
#include "grpc_client.h"
#include "reply.h"
#include "submit.pb-c.h"

#define CLIENT_TYPE "hpcpower_shim.client"
#define METHOD "/hpcpower.v1.Submit/AnnotateEach"

enum { DEFAULT_DEADLINE_MS = 20, MAX_DEADLINE_MS = 10000, MAX_SCRIPT_BYTES = 16 * 1024, MAX_TEXT_BYTES = 1024 };

struct client {
    double deadline_s;
    struct breaker breaker;
    struct grpc_client grpc;
};

/* Takes the value from the top of the stack. It must stay there until the message is packed. */
static void read_field(lua_State *L, const ProtobufCFieldDescriptor *field, void *member) {
    int type = lua_type(L, -1);
    if (field->type == PROTOBUF_C_TYPE_BYTES && type == LUA_TSTRING) {
        ProtobufCBinaryData *text = member;
        size_t limit = strcmp(field->name, "script") == 0 ? MAX_SCRIPT_BYTES : MAX_TEXT_BYTES;
        text->data = (uint8_t *)lua_tolstring(L, -1, &text->len);
        if (text->len > limit)
            text->len = limit;
    } else if (field->type == PROTOBUF_C_TYPE_UINT32 && type == LUA_TNUMBER) {
        double number = lua_tonumber(L, -1);
        *(uint32_t *)member = number >= UINT32_MAX ? UINT32_MAX : number > 0 ? (uint32_t)number : 0;
    } else if (field->type == PROTOBUF_C_TYPE_BOOL && type == LUA_TBOOLEAN) {
        *(protobuf_c_boolean *)member = lua_toboolean(L, -1);
    } else if (type != LUA_TNIL) {
        luaL_error(L, "field '%s' cannot be a %s", field->name, lua_typename(L, type));
    }
}

static void read_submission(lua_State *L, int table, Hpcpower__V1__Submission *submission) {
    const ProtobufCMessageDescriptor *descriptor = submission->base.descriptor;
    luaL_checkstack(L, (int)descriptor->n_fields + LUA_MINSTACK, "submission");
    for (unsigned i = 0; i < descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &descriptor->fields[i];
        lua_getfield(L, table, field->name);
        read_field(L, field, (char *)submission + field->offset);
    }
}

static void set_number(lua_State *L, const char *name, double value) {
    lua_pushnumber(L, value);
    lua_setfield(L, -2, name);
}

static int push_reply(lua_State *L, const struct reply *reply) {
    lua_createtable(L, 0, 7);
    lua_pushstring(L, reply->note);
    lua_setfield(L, -2, "note");
    lua_pushstring(L, reply->prefer);
    lua_setfield(L, -2, "prefer");
    set_number(L, "reserve_w", reply->reserve_w);
    set_number(L, "min_node_w", reply->min_node_w);
    set_number(L, "avg_node_w", reply->avg_node_w);
    set_number(L, "max_node_w", reply->max_node_w);
    set_number(L, "upper_node_w", reply->upper_node_w);
    return 1;
}

static int push_failure(lua_State *L, const char *why) {
    lua_pushnil(L);
    lua_pushstring(L, why);
    return 2;
}

static int annotate(lua_State *L) {
    struct client *client = luaL_checkudata(L, 1, CLIENT_TYPE);
    luaL_checktype(L, 2, LUA_TTABLE);
    double start_s = monotonic_s();
    if (!breaker_allows(&client->breaker, start_s))
        return push_failure(L, "paused after slow failures");

    Hpcpower__V1__Submission submission = HPCPOWER__V1__SUBMISSION__INIT;
    read_submission(L, 2, &submission);
    uint8_t *message = grpc_client_message(&client->grpc, hpcpower__v1__submission__get_packed_size(&submission));
    if (!message)
        return push_failure(L, "request: too large");
    hpcpower__v1__submission__pack(&submission, message);

    struct reply reply;
    bool answered = grpc_client_call(&client->grpc, start_s + client->deadline_s);
    if (answered && reply_decode(client->grpc.reply, client->grpc.reply_size, &reply)) {
        breaker_succeeded(&client->breaker);
        return push_reply(L, &reply);
    }
    grpc_client_close(&client->grpc);
    double now_s = monotonic_s();
    if (now_s - start_s > client->deadline_s / 2)
        breaker_failed_slowly(&client->breaker, now_s, client->deadline_s);
    return push_failure(L, answered ? "reply: not an Annotation" : client->grpc.error);
}

static int close_client(lua_State *L) {
    struct client *client = luaL_checkudata(L, 1, CLIENT_TYPE);
    grpc_client_close(&client->grpc);
    return 0;
}

static int new_client(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    double deadline_ms = luaL_optnumber(L, 2, DEFAULT_DEADLINE_MS);
    luaL_argcheck(L, deadline_ms >= 1 && deadline_ms <= MAX_DEADLINE_MS, 2, "deadline_ms must be from 1 to 10000");
    struct client *client = lua_newuserdata(L, sizeof *client);
    client->deadline_s = deadline_ms / 1e3;
    client->breaker = (struct breaker){0};
    luaL_argcheck(L, grpc_client_init(&client->grpc, path, METHOD), 1, "a socket's path must have 1 to 107 bytes");
    luaL_getmetatable(L, CLIENT_TYPE);
    lua_setmetatable(L, -2);
    return 1;
}

static int monotonic(lua_State *L) {
    lua_pushnumber(L, monotonic_s());
    return 1;
}

static int clear_errno(lua_State *L) {
    (void)L;
    errno = 0;
    return 0;
}

static void set_function(lua_State *L, const char *name, lua_CFunction function) {
    lua_pushcfunction(L, function);
    lua_setfield(L, -2, name);
}

__attribute__((visibility("default"))) int luaopen_hpcpower_shim(lua_State *L) {
    luaL_newmetatable(L, CLIENT_TYPE);
    set_function(L, "__gc", close_client);
    lua_newtable(L);
    set_function(L, "annotate", annotate);
    set_function(L, "close", close_client);
    lua_setfield(L, -2, "__index");

    lua_newtable(L);
    set_function(L, "client", new_client);
    set_function(L, "monotonic_s", monotonic);
    set_function(L, "clear_errno", clear_errno);
    return 1;
}
