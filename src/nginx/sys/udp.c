/*
 * Replays the datagrams that a UDP session received while it was suspended. nginx itself offers a
 * datagram to the session's read handler once, and then drops it.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>

#include <stdbool.h>


/* The first fields of ngx_udp_connection_t, which older versions declare in no header. */
typedef struct {
    ngx_rbtree_node_t   node;
    ngx_connection_t   *connection;
    ngx_buf_t          *buffer;
} ol_udp_connection_t;


/* The endpoints of a session, copied because the session may end during the replay. */
typedef struct {
    ngx_listening_t    *listening;
    ngx_socket_t        fd;
    ngx_sockaddr_t      remote;
    ngx_sockaddr_t      local;
    socklen_t           remote_length;
    socklen_t           local_length;
} ol_udp_endpoints_t;


/* Returns the datagram that the current read event announces, or a null string. */
ngx_str_t
ol_udp_get_datagram(ngx_connection_t *c)
{
    ngx_buf_t *b = c->udp ? ((ol_udp_connection_t *) c->udp)->buffer : NULL;

    return b ? (ngx_str_t) { b->last - b->pos, b->pos } : (ngx_str_t) ngx_null_string;
}


/* Follows the branch of ngx_event_recvmsg() for an existing session. */
static void
ol_udp_deliver(ngx_connection_t *c, ngx_str_t datagram)
{
    ngx_buf_t     b = { .pos = datagram.data, .last = datagram.data + datagram.len };
    ngx_event_t  *rev = c->read;

    ((ol_udp_connection_t *) c->udp)->buffer = &b;
    rev->ready = 1;
    rev->active = 0;

    rev->handler(rev);

    if (c->udp != NULL) {
        ((ol_udp_connection_t *) c->udp)->buffer = NULL;
    }
    rev->ready = 0;
    rev->active = 1;
}


static ssize_t
ol_udp_receive_nothing(ngx_connection_t *c, u_char *buffer, size_t size)
{
    return NGX_AGAIN;
}


/*
 * Starts a session for `datagram`, like the other branch of ngx_event_recvmsg(). The session is not
 * in the listener's tree, so the peer's next datagram starts another.
 */
static void
ol_udp_start_session(ol_udp_endpoints_t *endpoints, ngx_str_t datagram)
{
    ngx_listening_t   *ls = endpoints->listening;
    ngx_connection_t  *c = ngx_get_connection(endpoints->fd, ngx_cycle->log);
    ngx_atomic_t     **active_count;

    if (c == NULL) {
        return;
    }

    c->pool = ngx_create_pool(ls->pool_size, ngx_cycle->log);

    if (c->pool == NULL
        || (c->log = ngx_palloc(c->pool, sizeof(ngx_log_t))) == NULL
        || (c->sockaddr = ngx_palloc(c->pool, endpoints->remote_length)) == NULL
        || (c->local_sockaddr = ngx_palloc(c->pool, endpoints->local_length)) == NULL
        || (c->addr_text.data = ngx_pnalloc(c->pool, ls->addr_text_max_len)) == NULL
        || (c->buffer = ngx_create_temp_buf(c->pool, datagram.len)) == NULL)
    {
        if (c->pool != NULL) {
            ngx_destroy_pool(c->pool);
        }
        ngx_free_connection(c);
        c->fd = (ngx_socket_t) -1;
        return;
    }

    *c->log = ls->log;
    c->log->data = NULL;
    c->log->handler = NULL;
    c->pool->log = c->read->log = c->write->log = c->log;

    c->socklen = endpoints->remote_length;
    c->local_socklen = endpoints->local_length;
    ngx_memcpy(c->sockaddr, &endpoints->remote, c->socklen);
    ngx_memcpy(c->local_sockaddr, &endpoints->local, c->local_socklen);
    c->addr_text.len = ngx_sock_ntop(c->sockaddr, c->socklen, c->addr_text.data,
                                     ls->addr_text_max_len, 0);
    c->buffer->last = ngx_cpymem(c->buffer->last, datagram.data, datagram.len);

    c->listening = ls;
    c->type = SOCK_DGRAM;
    c->shared = 1;
#if (nginx_version >= 1023000)
    c->need_flush_buf = 1;
#endif
    c->recv = ol_udp_receive_nothing;
    c->send = ngx_udp_send;
    c->send_chain = ngx_udp_send_chain;
    c->read->active = 1;
    c->write->ready = 1;
    c->number = ngx_atomic_fetch_add(ngx_connection_counter, 1);

    /* Closing the session decrements this counter, which exists only with stub_status. */
    active_count = dlsym(RTLD_DEFAULT, "ngx_stat_active");
    if (active_count != NULL) {
        (void) ngx_atomic_fetch_add(*active_count, 1);
    }

    ls->handler(c);
}


/*
 * Calls `resume(session)`, and then delivers `datagrams` to the session of `c`. Once that session
 * has ended, as with proxy_requests or a refusal, each remaining datagram starts its own.
 */
void
ol_udp_resume_and_replay(ngx_connection_t *c, void (*resume)(void *), void *session,
    const ngx_str_t *datagrams, size_t datagram_count)
{
    ngx_atomic_uint_t   number = c->number;
    ol_udp_endpoints_t  endpoints = {
        .listening = c->listening,
        .fd = c->fd,
        .remote_length = c->socklen,
        .local_length = c->local_socklen,
    };
    size_t              i;

    ngx_memcpy(&endpoints.remote, c->sockaddr, c->socklen);
    ngx_memcpy(&endpoints.local, c->local_sockaddr, c->local_socklen);

    resume(session);

    /* A worker that is shutting down has closed the listening socket. */
    for (i = 0; i < datagram_count && !ngx_exiting; i++) {
        if (c->udp != NULL && c->number == number) {
            ol_udp_deliver(c, datagrams[i]);

        } else {
            ol_udp_start_session(&endpoints, datagrams[i]);
        }
    }
}
