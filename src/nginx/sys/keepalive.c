/*
 * Operations on an upstream connection that came from the keepalive cache.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>
#include <ngx_event_connect.h>

#if __has_include(<angie.h>)
#include <angie.h>
#endif


#if (NGX_SSL || NGX_COMPAT)
/* Weak, because the module and the nginx that loads it may differ in SSL support. */
extern ngx_int_t ngx_ssl_shutdown(ngx_connection_t *c) __attribute__((weak));
#endif


/* The kernel's smoothed round-trip time in milliseconds, or 0 for a Unix socket. */
uint32_t
ol_get_round_trip_ms(ngx_peer_connection_t *pc)
{
    struct tcp_info  info;
    socklen_t        length = sizeof(info);

    if (getsockopt(pc->connection->fd, IPPROTO_TCP, TCP_INFO, &info, &length) == -1) {
        return 0;
    }

    return info.tcpi_rtt / 1000;
}


/*
 * Makes the attempt open a new connection to the server that the balancer's get() has selected.
 * `code` is the result of that call, and the function returns its replacement.
 */
ngx_int_t
ol_bypass_keepalive_cache(ngx_peer_connection_t *pc, ngx_int_t code)
{
    ngx_connection_t  *c = pc->connection;

#if (defined angie_version && angie_version >= 1013000)
    /* Angie reads the cache in this hook, after get(). */
    pc->connect = NULL;
#endif

    if (code != NGX_DONE) {
        return code;
    }

#if (NGX_SSL || NGX_COMPAT)
    if (c->ssl) {
        /* With c->error set, the shutdown does no I/O and completes synchronously. */
        c->error = 1;
        (void) ngx_ssl_shutdown(c);
    }
#endif

    if (c->pool) {
        ngx_destroy_pool(c->pool);
    }

    ngx_close_connection(c);
    pc->connection = NULL;
    pc->cached = 0;

    return NGX_OK;
}
