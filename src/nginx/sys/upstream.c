/*
 * The gate's accessors for bitfields, macros and the cache, which nginx may be built without.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

#include <stdbool.h>


bool
ol_is_background(ngx_http_request_t *r)
{
    return r->background;
}


/* A slice is a subrequest for the URI of a request whose header has been sent. */
bool
ol_has_response_begun(ngx_http_request_t *r)
{
    return r != r->main && r->main->header_sent && !r->background
           && r->uri.data == r->main->uri.data;
}


bool
ol_has_client_disconnected(ngx_http_request_t *r)
{
    return r->connection->error;
}


/*
 * Until the connection is established, request_sent describes the previous attempt. Angie has already
 * moved a reusable connection to the keepalive cache.
 */
bool
ol_was_request_sent(ngx_http_upstream_t *u)
{
    return u->peer.connection ? u->request_sent : u->state->bytes_sent > 0;
}


/* A keepalive connection that fails with no timeout and no data was probably closed while idle. */
bool
ol_was_closed_while_idle(ngx_http_upstream_t *u)
{
    ngx_connection_t  *c = u->peer.connection;

    return u->peer.cached && c && !c->read->timedout && !c->write->timedout
           && u->state->bytes_received == 0;
}


/* Returns the seconds since the cache entry expired, or -1 if there is no expired entry. */
int64_t
ol_get_stale_seconds(ngx_http_request_t *r, bool *is_served_on_error)
{
#if (NGX_HTTP_CACHE)
    ngx_http_upstream_t           *u = r->upstream;
    ngx_http_file_cache_header_t  *file;

    if (u->cache_status == NGX_HTTP_CACHE_EXPIRED) {
        *is_served_on_error = r->cache->stale_error
            || (u->conf->cache_use_stale
                & (NGX_HTTP_UPSTREAM_FT_ERROR|NGX_HTTP_UPSTREAM_FT_HTTP_503));

        /* r->cache->valid_sec has been cleared for the new response. */
        file = (ngx_http_file_cache_header_t *) r->cache->buf->pos;

        return ngx_max(ngx_time() - file->valid_sec, 0);
    }
#endif

    return -1;
}


/* Disables retries, and makes nginx serve the stale cache entry on the next upstream failure. */
void
ol_force_stale_response(ngx_http_request_t *r)
{
#if (NGX_HTTP_CACHE)
    r->cache->stale_error = 1;
#endif
    r->upstream->peer.tries = 0;
    r->upstream->peer.cached = 0;
}


/* Finalizes the upstream and releases its cache lock. The caller must finalize the request. */
void
ol_clean_up_upstream(ngx_http_request_t *r)
{
    r->main->count++;
    (*r->upstream->cleanup)(r);
}


/* Whether nginx relays raw bytes after the response header that it is sending. */
bool
ol_is_upgraded(ngx_http_request_t *r)
{
    return r->headers_out.status == NGX_HTTP_SWITCHING_PROTOCOLS
           && r->upstream != NULL
           && r->upstream->upgrade;
}


void
ol_enable_lingering_close(ngx_http_request_t *r)
{
    r->lingering_close = 1;
}
