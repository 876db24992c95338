"""hpcpower's hook for the PBS server: notes a job's predicted power, and reserves it as a consumable resource.

PBS rejects a job whose hook fails, and serves nobody while one runs, so every error is caught and the daemon has a
deadline. This is Python 3.6 and the standard library: grpcio does not survive the server's interpreter restarts.
"""

import json
import math
import re
import socket
import struct
import sys
import time
import types

import pbs

DEFAULTS = {"socket": "/run/hpcpower/submit.sock", "policy": "/var/lib/hpcpower/plugin.policy", "deadline_ms": 20}
ANNOTATE_ONLY = {"limits_w": {}, "node_w": 0, "cpus": 0, "gpus": 0, "nodes": 0}
NOTE_RESOURCE = "hpcpower_note"
SIZE_RESOURCES = ("select", "place", "nodes", "ncpus", "ngpus", "mem")
MAX_TEXT_BYTES = 2048  # so that a call fits in one HTTP/2 frame
MAX_REPLY_BYTES = 65536
MAX_CALLS = 2**20  # on one connection
MAX_COUNT = 2**31 - 1
QUIET_S = 60
DEFAULT_QUEUE_KEPT_S = 2
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
STREAM = 1

# A hook's globals are fresh on every call. A module lasts until the interpreter restarts.
kept = sys.modules.get("hpcpower_hook_state_3")
if kept is None:
    kept = sys.modules["hpcpower_hook_state_3"] = types.ModuleType("hpcpower_hook_state_3")
    kept.logged_s, kept.files, kept.starts = {}, {}, []
    kept.default_queue, kept.default_queue_s = "", -math.inf
    kept.link, kept.calls, kept.slow_failures, kept.closed_until_s, kept.refused_s = None, 0, 0, 0.0, None


def log(subject, detail):
    now_s = time.monotonic()
    if now_s - kept.logged_s.get(subject, -QUIET_S) >= QUIET_S:
        kept.logged_s[subject] = now_s
        pbs.logmsg(pbs.LOG_WARNING, f"hpcpower: {subject}: {detail!a}"[:400])


def read(path, parse):
    """None if the file is missing; the last good content if it is damaged."""
    text, parsed = kept.files.get(path, (None, None))
    try:
        with open(path, encoding="utf-8") as file:  # noqa: PTH123 - pathlib would be imported anew at each restart
            new_text = file.read()
        if new_text != text:
            parsed = parse(new_text)
            kept.files[path] = new_text, parsed
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        log("ignoring " + path, error)
    return parsed


def parse_settings(text):
    settings = json.loads(text)
    for key in settings:
        if type(settings[key]) is not type(DEFAULTS[key]):
            raise TypeError(key)
    return settings


# ---- The policy, which holds when all else fails; docs/slurm-plugin.md describes the file ----


def parse_policy(text):
    values, queues = {}, {}
    for line in text.splitlines():
        words = dict(word.split("=", 1) for word in line.partition("#")[0].split())
        if "partition" in words:
            queue = {key: int(words[key]) for key in ("enforce", "node_w", "cpus", "gpus", "nodes")}
            domains = (each.split(":") for each in words.get("domains", "").split(",") if each)
            queues[words["partition"]] = dict(queue, limits_w={name: int(limit_w) for name, limit_w in domains})
        else:
            values.update(words)
    if values["version"] != "1":
        raise ValueError("not version 1")
    limit_w = int(values["limit_w"])
    for queue in queues.values():
        enforced = queue["enforce"] and limit_w > 0
        queue["limits_w"] = dict(queue["limits_w"], **{values["licence"]: limit_w}) if enforced else {}
    return queues


def queue_policy(settings, name):
    queues = read(settings["policy"], parse_policy) or {}
    return queues.get(name) or queues.get("*") or ANNOTATE_ONLY


def fallback_w(queue, request):
    nodes = request["min_nodes"] or max(
        math.ceil(request["min_cpus"] / max(queue["cpus"], 1)),
        math.ceil(request["gpus_per_job"] / max(queue["gpus"], 1)),
        # A chunk cannot be split, so on nodes that it does not share each may need its own.
        request["chunks"] if request["exclusive"] else 1,
    )
    return queue["node_w"] * min(nodes, queue["nodes"] or nodes)


# ---- The request ----


def text_of(value):
    return "" if value is None else str(value)


def resource(job, name):
    try:
        return job.Resource_List[name]  # only a subscript loads a queued job's values
    except AttributeError:  # the site has not defined it
        return None


def megabytes(text):
    size = re.match(r"(\d+)([kmgtp]?)(w?)", text.lower())
    return int(size[1]) * 1024 ** " kmgtp".index(size[2] or " ") * (8 if size[3] else 1) / 2**20 if size else 0


def chunks_of(asked):
    """The count and the resources of each kind of chunk, and whether each chunk is a node."""
    if not (asked["select"] or asked["nodes"]):
        return [(1, asked)], True
    chunks = []
    for chunk in (asked["select"] or asked["nodes"]).partition("#")[0].split("+"):
        words = chunk.split(":")
        amounts = dict(word.split("=", 1) for word in words if "=" in word)
        if not asked["select"]:
            amounts = {"ncpus": amounts.get("ppn", "1"), "ngpus": amounts.get("ngpus") or amounts.get("gpus")}
        chunks.append((int(words[0]) if words[0].isdigit() else 1, amounts))
    return chunks, not asked["select"]


def request_of(user, queue, *jobs):
    """The fields of Submission in submit.proto. Each comes from the first of `jobs` that has it."""

    def first(get, name):
        return next((value for value in (get(job, name) for job in jobs) if value is not None), None)

    asked = {name: text_of(first(resource, name)) for name in SIZE_RESOURCES}
    chunks, scattered = chunks_of(asked)
    count = sum(times for times, _ in chunks)
    cpus = sum(times * int(each.get("ncpus") or 1) for times, each in chunks)
    mem_mb = sum(times * megabytes(each.get("mem", "")) for times, each in chunks) or megabytes(asked["mem"])
    nodes = count if scattered or count == 1 or "scatter" in asked["place"] else int("pack" in asked["place"])
    project = text_of(first(getattr, "project")).replace("_pbs_project_default", "")
    command = text_of(first(getattr, "executable")) + " " + text_of(first(getattr, "argument_list"))
    return {
        "user": user,
        "account": text_of(first(getattr, "Account_Name")) or project,
        "partition": queue,
        "name": text_of(first(getattr, "Job_Name")),
        "script": re.sub(r"</?jsdl-hpcpa:\w+>", " ", command[:MAX_TEXT_BYTES]).strip(),
        "chunks": count,
        "min_nodes": nodes,
        "min_cpus": cpus,
        "gpus_per_job": sum(times * int(each.get("ngpus") or 0) for times, each in chunks),
        "mem_per_node_mb": round(mem_mb / nodes) if nodes else 0,
        "mem_per_cpu_mb": round(mem_mb / max(cpus, 1)),
        "time_limit_s": int(first(resource, "walltime") or 0),
        "exclusive": "excl" in asked["place"] or "#excl" in asked["nodes"],
    }


# ---- One unary gRPC call ----

TEXT_FIELDS = {"user": 1, "account": 2, "partition": 3, "name": 5, "script": 6}
NUMBER_FIELDS = {
    "min_nodes": 7,
    "min_cpus": 12,
    "gpus_per_job": 13,
    "mem_per_node_mb": 18,
    "mem_per_cpu_mb": 19,
    "time_limit_s": 20,
    "exclusive": 21,
}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(request):
    parts = []
    for name, field in TEXT_FIELDS.items():
        text = request[name].encode("utf-8", "replace")[:MAX_TEXT_BYTES]
        parts += [varint(field << 3 | 2), varint(len(text)), text]
    for name, field in NUMBER_FIELDS.items():
        parts += [varint(field << 3), varint(min(max(int(request[name]), 0), MAX_COUNT))]
    return b"".join(parts)


def read_varint(data, at):
    number = 0
    for shift in range(0, 70, 7):
        number, at = number | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return number, at
    raise ValueError("overlong number")


def decode(reply):
    """The note and the watts of an Annotation."""
    if len(reply) < 5 or struct.unpack_from(">BI", reply) != (0, len(reply) - 5):
        raise ValueError("the daemon sent no annotation")
    fields, at = {}, 5
    while at < len(reply):
        key, at = read_varint(reply, at)
        value, at = read_varint(reply, at) if key & 7 in (0, 2) else ({1: 8, 5: 4}[key & 7], at)
        if key & 7:
            value, at = reply[at : at + value], at + value
        fields[key] = value
    note, reserve_w = fields[1 << 3 | 2].decode("ascii"), fields[2 << 3]
    if not re.fullmatch(r"hpcpower\[[\w= .]{1,190}\]", note) or reserve_w < 1:
        raise ValueError("implausible reply")
    return note, reserve_w


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def waiting(link, deadline_s):
    link.settimeout(max(deadline_s - time.monotonic(), 1e-6))
    if time.monotonic() > deadline_s:
        raise socket.timeout("timed out")
    return link


def frames(link, deadline_s):
    while True:
        size = int.from_bytes(kept.unread[:3], "big")
        if size > MAX_REPLY_BYTES:
            raise ValueError("overlong frame")
        if len(kept.unread) >= 9 + size:
            whole, kept.unread = kept.unread[: 9 + size], kept.unread[9 + size :]
            yield whole[3], whole[4], whole[9:]
            continue
        more = waiting(link, deadline_s).recv(MAX_REPLY_BYTES)
        if not more:
            raise ConnectionError("the daemon hung up")
        kept.unread += more


def opening():
    """Starts the connection's one stream, with windows so wide that they never need an update."""
    # :method POST and :scheme http from HPACK's static table, then literals.
    headers = b"\x83\x86\x04\x20/hpcpower.v1.Submit/AnnotateEach\x01\x09localhost"
    headers += b"\x0f\x10\x10application/grpc\x00\x02te\x08trailers"
    window = struct.pack(">I", MAX_CALLS * 1024)  # more than any annotation uses up
    return (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + frame(SETTINGS, 0, 0)
        + frame(HEADERS, END_HEADERS, STREAM, headers)
        + frame(WINDOW_UPDATE, 0, 0, window)
        + frame(WINDOW_UPDATE, 0, STREAM, window)
    )


def exchange(path, message, deadline_s):
    """Reply headers go undecoded: a call that failed has no message, which is all that matters here."""
    said = frame(DATA, 0, STREAM, struct.pack(">BI", 0, len(message)) + message)
    if kept.link is None:
        kept.link, kept.calls, kept.unread = socket.socket(socket.AF_UNIX), 0, b""
        waiting(kept.link, deadline_s).connect(path)
        said = opening() + said
    link, kept.calls = kept.link, kept.calls + 1
    waiting(link, deadline_s).sendall(said, socket.MSG_NOSIGNAL)
    reply = b""
    for kind, flags, payload in frames(link, deadline_s):
        reply += payload if kind == DATA else b""
        if len(reply) >= min(5 + int.from_bytes(reply[1:5], "big"), MAX_REPLY_BYTES):
            break
        if kind in (SETTINGS, PING) and not flags & ACK:
            waiting(link, deadline_s).sendall(
                frame(kind, ACK, 0, payload if kind == PING else b""), socket.MSG_NOSIGNAL
            )
        elif kind in (GOAWAY, RST_STREAM) or (kind in (DATA, HEADERS) and flags & END_STREAM):
            raise ConnectionError("the daemon ended the call")
    return reply


def hang_up():
    if kept.link is not None:
        kept.link.close()
    kept.link = None


def ask(settings, request):
    """The note and the watts, or None. After two slow failures in a row the daemon is left alone for a while."""
    started_s, allowed_s = time.monotonic(), min(max(settings["deadline_ms"], 1), 10000) / 1000
    if started_s < kept.closed_until_s:
        return None
    if kept.calls >= MAX_CALLS:
        hang_up()
    for last_try in (True,) if kept.link is None else (False, True):
        try:
            answer = decode(exchange(settings["socket"], encode(request), started_s + allowed_s))
            kept.slow_failures = 0
            return answer
        except (OSError, ValueError, LookupError, KeyboardInterrupt) as error:
            hang_up()
            if last_try or not isinstance(error, ConnectionError):  # else the daemon may have restarted
                log("no prediction from " + settings["socket"], error)
                break
    if time.monotonic() - started_s > allowed_s / 2:
        kept.slow_failures = min(kept.slow_failures + 1, 10)
        if kept.slow_failures >= 2:
            kept.closed_until_s = time.monotonic() + allowed_s * min(5 * 2 ** (kept.slow_failures - 2), 100)
    return None


# ---- The events ----


def put(job, name, value):
    try:
        job.Resource_List[name] = value
    except Exception as error:
        log("cannot set the resource " + name, error)


def annotate(settings, user, queue_name, job, *before):
    """A job that is being altered keeps at least what it held `before`."""
    queue = queue_policy(settings, queue_name)
    try:
        request = request_of(user, queue_name, job, *before)
    except ValueError as error:  # if PBS accepts it all the same, it must not run for free
        log("unreadable request", error)
        note, reserve_w = None, queue["node_w"] * max(queue["nodes"], 1)
    else:
        note, reserve_w = ask(settings, request) or (None, fallback_w(queue, request))
    for name, limit_w in queue["limits_w"].items():
        held_w = [int(resource(old, name) or 0) for old in before]
        put(job, name, min(max(reserve_w, 1, *held_w), limit_w))
    if note:
        put(job, NOTE_RESOURCE, note)


def waits(job):
    return job.job_state in (pbs.JOB_STATE_QUEUED, pbs.JOB_STATE_HELD, pbs.JOB_STATE_WAITING, pbs.JOB_STATE_TRANSIT)


def default_queue():
    """Asking PBS takes half a millisecond, which a burst of submissions pays once."""
    if time.monotonic() - kept.default_queue_s > DEFAULT_QUEUE_KEPT_S:
        kept.default_queue, kept.default_queue_s = str(pbs.server().default_queue), time.monotonic()
    return kept.default_queue


def routes(settings, name):
    """Asking PBS takes time, and the policy names execution queues alone."""
    if name in (read(settings["policy"], parse_policy) or {}):
        return False
    return any(queue.name == name and queue.queue_type == pbs.QTYPE_ROUTE for queue in pbs.server().queues())


def on_queuejob(settings, event):
    """A job for a routing queue is left until it arrives, unless it is an array: PBS drops later changes to those."""
    job, name = event.job, text_of(event.job.queue) or default_queue()
    if not (hasattr(pbs, "POSTQUEUEJOB") and job.array_indices_submitted is None and routes(settings, name)):
        annotate(settings, event.requestor, name, job)


def on_postqueuejob(settings, event):
    """This fires again after routing and qmove, and for every job when the server starts."""
    job = event.job
    if not waits(job) or job.array_index is not None or job.queue.queue_type == pbs.QTYPE_ROUTE:
        return
    queue = queue_policy(settings, str(job.queue))
    if any(resource(job, name) is None for name in queue["limits_w"] or [NOTE_RESOURCE]):
        annotate(settings, text_of(job.euser), str(job.queue), job)


def on_modifyjob(settings, event):
    """PBS refuses the whole of an alteration that touches a running job's watts."""
    job, before = event.job, event.job_o
    if waits(before) and any(resource(job, name) is not None for name in SIZE_RESOURCES):
        annotate(settings, text_of(before.euser), str(before.queue), job, before)


def on_runjob(settings, event):
    """Returns the reason if the job is to wait.

    The server's total includes what running jobs hold and do not draw. PBS frees all that a job held when it ends, so
    until the daemon has lowered the total again, jobs may take only what was free when it last looked.
    """
    room, now_s = read(settings["policy"] + ".room", json.loads), time.time()
    if not room or not room["seen_s"] <= now_s < room["until_s"] or str(event.job.queue) in room["exempt"]:
        return None
    needs_w = {name: int(resource(event.job, name) or 0) for name in room["free_w"]}
    kept.starts = [start for start in kept.starts if start[0] >= room["seen_s"]]
    end_s = now_s + int(resource(event.job, "walltime") or MAX_COUNT)
    for name, need_w in needs_w.items() if event.requestor == "Scheduler" else ():
        left_w = room["free_w"][name] - sum(taken_w.get(name, 0) for _, taken_w in kept.starts) - need_w
        # Once one job waits for the next look, all do, or smaller ones would take its nodes.
        if need_w and (left_w < 0 or kept.refused_s == room["seen_s"]):
            kept.refused_s = room["seen_s"]
            return f"hpcpower is recounting the resource: {name}"
        cuts = room["drains"].get(name, ())
        if need_w and left_w < sum(cut_w for from_s, to_s, cut_w in cuts if from_s < end_s and now_s < to_s):
            return f"hpcpower expects a cut within the job's walltime in the resource: {name}"
    kept.starts.append((now_s, needs_w))
    return None


def main():
    handlers = {pbs.QUEUEJOB: on_queuejob, pbs.MODIFYJOB: on_modifyjob, pbs.RUNJOB: on_runjob}
    handlers[getattr(pbs, "POSTQUEUEJOB", None)] = on_postqueuejob  # from 23.06
    event, refusal = pbs.event(), None
    try:
        given = read(pbs.hook_config_filename, parse_settings) if pbs.hook_config_filename else None
        refusal = handlers[event.type](dict(DEFAULTS, **(given or {})), event)
    except (Exception, KeyboardInterrupt) as error:  # the hook's alarm arrives as the second
        log("job accepted after an error", error)
    if refusal:
        event.reject(refusal)


main()
