/*
 * Accessors for macros, and for bitfields, whose offsets in the generated Rust bindings are wrong
 * on some nginx versions.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>
#include <ngx_channel.h>

#include <stdbool.h>


#ifdef ngx_angie_sign

extern ngx_module_t  ngx_origin_limit_core_module;
extern ngx_module_t  ngx_http_origin_limit_module;
extern ngx_module_t  ngx_http_origin_limit_filter_module;
extern ngx_module_t  ngx_http_origin_limit_pacing_module;
extern ngx_module_t  ngx_stream_origin_limit_module;

/* Angie loads only modules with its signature and version, which the Rust bindings omit. */
__attribute__((constructor)) static void
ol_sign_for_angie(void)
{
    ngx_module_t  *modules[] = {
        &ngx_origin_limit_core_module,
        &ngx_http_origin_limit_module,
        &ngx_http_origin_limit_filter_module,
        &ngx_http_origin_limit_pacing_module,
        &ngx_stream_origin_limit_module,
    };

    for (size_t i = 0; i < sizeof(modules) / sizeof(modules[0]); i++) {
        modules[i]->angie_sign = ngx_angie_sign;
        modules[i]->version = angie_version;
    }
}

#endif


void
ol_write_log(ngx_uint_t level, ngx_log_t *log, u_char *text, size_t length)
{
    ngx_log_error(level, log, 0, "%*s", length, text);
}


bool
ol_is_from_cache(ngx_http_request_t *r)
{
#if (NGX_HTTP_CACHE)
    return r->cached;
#else
    return false;
#endif
}


bool
ol_may_use_error_page(ngx_http_request_t *r)
{
    return !r->error_page && r->uri_changes != 0;
}


/* Suppresses the "100 Continue" response when the request body is discarded. */
void
ol_skip_expect(ngx_http_request_t *r)
{
    r->expect_tested = 1;
}


/*
 * Calls `read(data)`, then restores the request's regex captures and its cached variable values,
 * except the variable at `preserved_index`. Does not call `read` if allocation fails.
 */
void
ol_read_without_side_effects(ngx_http_request_t *r, ngx_uint_t preserved_index, void (*read)(void *), void *data)
{
    ngx_http_core_main_conf_t *cmcf = ngx_http_get_module_main_conf(r, ngx_http_core_module);
    size_t size = cmcf->variables.nelts * sizeof(ngx_http_variable_value_t);
    ngx_http_variable_value_t *values = ngx_palloc(r->pool, size);

    if (values == NULL) {
        return;
    }
    ngx_memcpy(values, r->variables, size);

#if (NGX_PCRE)
    ngx_uint_t ncaptures = r->ncaptures, realloc_captures = r->realloc_captures;
    int *captures = r->captures;
    u_char *captures_data = r->captures_data;

    r->realloc_captures = 1;
#endif

    read(data);

#if (NGX_PCRE)
    r->ncaptures = ncaptures;
    r->realloc_captures = realloc_captures;
    r->captures = captures;
    r->captures_data = captures_data;
#endif

    values[preserved_index] = r->variables[preserved_index];
    ngx_memcpy(r->variables, values, size);
}


/* Increments the reference count, so the request needs one more ngx_http_finalize_request(). */
void
ol_increment_request_count(ngx_http_request_t *r)
{
    r->main->count++;
}


void
ol_omit_body(ngx_http_request_t *r)
{
    r->header_only = 1;
}


/* Returns false for the implicit location of a server block, and for "if" and "limit_except". */
bool
ol_is_location(ngx_http_core_loc_conf_t *conf)
{
    return conf->name.len != 0 && !conf->noname;
}


ngx_str_t
ol_get_variable(ngx_http_request_t *r, ngx_uint_t index)
{
    ngx_http_variable_value_t  *v = &r->variables[index];

    if (!v->valid || v->no_cacheable) {
        v = ngx_http_get_flushed_variable(r, index);
    }

    if (v == NULL || v->not_found) {
        return (ngx_str_t) ngx_null_string;
    }

    return (ngx_str_t) { v->len, v->data };
}


void
ol_set_variable(ngx_http_variable_value_t *v, ngx_str_t value, bool is_cacheable)
{
    v->len = value.len;
    v->data = value.data;
    v->valid = 1;
    v->no_cacheable = !is_cacheable;
    v->not_found = (value.data == NULL);
}


/* Registers `fd` with the event loop for the worker's lifetime, like nginx's master channel. */
ngx_int_t
ol_add_read_event(ngx_fd_t fd, ngx_event_handler_pt on_readable)
{
    return ngx_add_channel_event((ngx_cycle_t *) ngx_cycle, fd, NGX_READ_EVENT, on_readable);
}
