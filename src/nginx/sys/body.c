/*
 * Accessors for request and response bodies: bitfields, macros and optional fields.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

#include <stdbool.h>


bool
ol_has_unread_body(ngx_http_request_t *r)
{
    return r == r->main && r->request_body == NULL && !r->discard_body
           && (r->headers_in.content_length_n > 0 || r->headers_in.chunked);
}


/* With "proxy_request_buffering off", request_body holds only the part that is being forwarded. */
bool
ol_is_body_streamed(ngx_http_request_t *r)
{
    return r->reading_body || r->request_body_no_buffering;
}


/* The gzip filter reads headers_in.accept_encoding, and the backend gets the header list. */
ngx_int_t
ol_detach_accept_encoding(ngx_http_request_t *r)
{
#if (NGX_HTTP_GZIP || NGX_HTTP_HEADERS)
    ngx_table_elt_t  *copy;

    if (r->headers_in.accept_encoding) {
        copy = ngx_palloc(r->pool, sizeof(ngx_table_elt_t));
        if (copy == NULL) {
            return NGX_ERROR;
        }

        *copy = *r->headers_in.accept_encoding;
        r->headers_in.accept_encoding = copy;
    }
#endif

    return NGX_OK;
}


/* For a header filter: makes the copy filter read file buffers before they reach our filter. */
void
ol_require_response_in_memory(ngx_http_request_t *r)
{
    r->filter_need_in_memory = 1;
}


/*
 * For a header filter: allows the body's length to change, and disables proxy_buffering, which
 * would delay events and let the backend generate into a temporary file.
 */
void
ol_prepare_response_stream(ngx_http_request_t *r)
{
    ngx_http_clear_content_length(r);
    ngx_http_clear_accept_ranges(r);

    if (r->upstream) {
        r->upstream->buffering = 0;
    }
}


/*
 * Makes an unbuffered upstream treat its response as complete. It then closes the backend's
 * connection, and ends the client's response normally.
 */
void
ol_end_upstream_response(ngx_http_request_t *r)
{
    if (r->upstream && !r->upstream->buffering) {
        r->upstream->length = 0;
    }
}


bool
ol_has_buffered_output(ngx_http_request_t *r)
{
    return r->connection->buffered;
}
