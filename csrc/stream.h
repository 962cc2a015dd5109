/* Jobs between memory and a blocking socket. All here is entered and left with the crew's lock.
 *
 * A cancelled job lets go of the caller's memory at once, but still moves as many bytes: the stream has no frames.
 * For the same reason a failed job ends the stream, or the next one's bytes would be taken for the rest of its own.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define BOUNCE (256 << 10) /* small enough to stay in the cache between packing and sending */
#define AT_ONCE (64 << 10) /* up to here, moving the bytes is quicker than waking a thread */
#define LONG_RUN 4096      /* from here on, the kernel takes runs one by one quicker than they can be packed */
#define MAX_RUNS (SLICE / LONG_RUN + 1)

/* Through the bounce buffer, or straight from or to a staging slot, which outlives a cancel. */
static void stream_packed(Crew *crew, Job *job, char *slot) {
    int64_t at = job->cursor, size = MIN(BOUNCE, job->end - at);
    int error = 0, sending = crew->kind == SEND;
    if (!slot && sending && !job->cancelled) touch(crew, job, at, size, NULL, crew->bounce);
    pthread_mutex_unlock(&crew->lock);
    char *data = slot ? slot + (at - job->begin) : crew->bounce;
    for (int64_t left = size; left && !error;) {
        ssize_t moved = sending ? send(crew->socket, data, left, MSG_NOSIGNAL) : recv(crew->socket, data, left, MSG_WAITALL);
        if (moved > 0) data += moved, left -= moved;
        else if (moved == 0) error = ECONNRESET;
        else if (errno != EINTR) error = errno;
    }
    pthread_mutex_lock(&crew->lock);
    if (!slot && !sending && !job->cancelled && !error) touch(crew, job, at, size, crew->bounce, NULL);
    job->cursor += size, job->error = error;
}

/* Hands the socket the pool's own pages. They may be read after a cancel, but then the commit is refused.
 * The pipe lives for one slice, since all of a user's pipes share a quota. Returns 0 if the kernel refuses. */
static int send_runs(Crew *crew, Job *job, struct iovec *runs, int count) {
    int pipe[2] = {-1, -1}, error = 0;
    enter(crew, job);
    ssize_t lent = pipe2(pipe, O_CLOEXEC) || fcntl(pipe[1], F_SETPIPE_SZ, SLICE) < 0 ? -1 : vmsplice(pipe[1], runs, count, SPLICE_F_NONBLOCK);
    int refusal = lent < 0 ? errno : 0;
    leave(crew, job);
    pthread_mutex_unlock(&crew->lock);
    ssize_t left = lent;
    while (left > 0 && !error) {
        ssize_t moved = splice(pipe[0], NULL, crew->socket, NULL, left, 0); /* this thread blocks SIGPIPE */
        if (moved > 0) left -= moved;
        else if (moved == 0) error = ECONNRESET;
        else if (errno != EINTR) error = errno;
    }
    if (left == lent && (error == EPERM || error == ENOSYS || error == EINVAL)) refusal = error, lent = -1;
    if (pipe[0] >= 0) close(pipe[0]), close(pipe[1]);
    pthread_mutex_lock(&crew->lock);
    if (lent > 0) job->cursor += lent, job->error = error;
    else crew->refusal = refusal;
    return lent > 0;
}

/* Takes what has arrived, or else waits for more. */
static int receive_runs(Crew *crew, Job *job, struct iovec *runs, int count) {
    enter(crew, job);
    ssize_t moved = recvmsg(crew->socket, &(struct msghdr){.msg_iov = runs, .msg_iovlen = count}, MSG_DONTWAIT);
    int error = moved < 0 ? errno : ECONNRESET;
    leave(crew, job);
    if (moved > 0) job->cursor += moved;
    else if (error != EAGAIN && error != EINTR) job->error = error;
    else {
        pthread_mutex_unlock(&crew->lock);
        poll(&(struct pollfd){.fd = crew->socket, .events = POLLIN}, 1, -1);
        pthread_mutex_lock(&crew->lock);
    }
    return 1;
}

static void stream_slice(Crew *crew, Job *job) {
    struct iovec runs[MAX_RUNS];
    int sending = crew->kind == SEND;
    char *slot = sending ? job->src : job->dst;
    int64_t end = MIN(job->cursor + SLICE, job->end);
    int count = slot || job->cancelled ? 0 : list_runs(job->table, job->cursor, end, !sending, LONG_RUN, runs, MAX_RUNS);
    if (crew->error) job->error = crew->error;
    else if (!count || !(sending ? send_runs : receive_runs)(crew, job, runs, count)) stream_packed(crew, job, slot);
    if (job->error && !crew->error) crew->error = job->error, shutdown(crew->socket, SHUT_RDWR);
    if (job->cursor == job->end || job->error) dequeue(crew, job), finish(crew, job);
}

/* Moves what it can of a small job without waiting. The queue must be empty. Errors are left for the thread to find. */
static void stream_at_once(Crew *crew, Job *job) {
    int64_t size = job->end - job->begin, moved;
    if (size > AT_ONCE || crew->error || job->cancelled || job->src || job->dst) return;
    if (crew->kind == SEND) {
        copy_range(job->table, job->begin, job->end, NULL, crew->bounce, 0);
        moved = send(crew->socket, crew->bounce, size, MSG_NOSIGNAL | MSG_DONTWAIT);
    } else if ((moved = recv(crew->socket, crew->bounce, size, MSG_DONTWAIT)) > 0)
        copy_range(job->table, job->begin, job->begin + moved, crew->bounce, NULL, 0);
    if (moved > 0) job->cursor += moved;
}
