/*
 * Accessors for nginx's stream module.
 *
 * That module may be absent, or be loaded after this one, so its symbols are resolved with dlsym()
 * when a stream block is parsed.
 */

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_stream.h>

#include <stdbool.h>


#define OL_IMPORTS(X)                                                                              \
    X(ngx_stream_module)                                                                           \
    X(ngx_stream_core_module)                                                                      \
    X(ngx_stream_add_variable)                                                                     \
    X(ngx_stream_get_variable_index)                                                               \
    X(ngx_stream_get_flushed_variable)                                                             \
    X(ngx_stream_compile_complex_value)                                                            \
    X(ngx_stream_complex_value)                                                                    \
    X(ngx_stream_core_run_phases)                                                                  \
    X(ngx_stream_finalize_session)

#define OL_DECLARE(symbol)  __typeof__(symbol) *symbol;
#define OL_RESOLVE(symbol)  && (imports.symbol = dlsym(RTLD_DEFAULT, #symbol)) != NULL

static struct { OL_IMPORTS(OL_DECLARE) } imports;

#define OL_CORE_MODULE  (*imports.ngx_stream_core_module)


/* The counterpart of `Phase` in stream.rs. */
static const ngx_stream_phases  ol_phases[] = {
    NGX_STREAM_ACCESS_PHASE, NGX_STREAM_SSL_PHASE, NGX_STREAM_LOG_PHASE
};


typedef struct {
    ngx_stream_session_t  *session;
    ngx_connection_t      *connection;
    void                  *server_conf;
    void                 **module_context;
} ol_session_t;


bool
ol_stream_resolve_imports(void)
{
    return true OL_IMPORTS(OL_RESOLVE);
}


void *
ol_stream_get_main_conf(ngx_conf_t *cf, ngx_uint_t module_index)
{
    return ((ngx_stream_conf_ctx_t *) cf->ctx)->main_conf[module_index];
}


void *
ol_stream_get_server_conf(ngx_conf_t *cf, ngx_uint_t module_index)
{
    return ((ngx_stream_conf_ctx_t *) cf->ctx)->srv_conf[module_index];
}


ngx_int_t
ol_stream_get_variable_index(ngx_conf_t *cf, ngx_str_t *name)
{
    return imports.ngx_stream_get_variable_index(cf, name);
}


void *
ol_stream_compile_script(ngx_conf_t *cf, ngx_str_t *text)
{
    ngx_stream_compile_complex_value_t  compiler = { .cf = cf, .value = text };

    compiler.complex_value = ngx_pcalloc(cf->pool, sizeof(ngx_stream_complex_value_t));

    if (compiler.complex_value == NULL
        || imports.ngx_stream_compile_complex_value(&compiler) != NGX_OK)
    {
        return NULL;
    }

    return compiler.complex_value;
}


ngx_array_t *
ol_stream_get_variable_names(ngx_conf_t *cf)
{
    ngx_stream_core_main_conf_t *cmcf = ngx_stream_conf_get_module_main_conf(cf, OL_CORE_MODULE);

    return &cmcf->variables_keys->keys;
}


bool
ol_stream_add_variable(ngx_conf_t *cf, ngx_str_t *name, ngx_stream_get_variable_pt get_handler,
    uintptr_t data)
{
    ngx_stream_variable_t *v = imports.ngx_stream_add_variable(cf, name, NGX_STREAM_VAR_NOCACHEABLE);

    if (v == NULL) {
        return false;
    }

    v->get_handler = get_handler;
    v->data = data;
    return true;
}


/* Inserts `handler` at index 0, where the log phase starts. The other phases run in reverse. */
bool
ol_stream_add_phase_handler(ngx_conf_t *cf, ngx_uint_t phase, ngx_stream_handler_pt handler)
{
    ngx_stream_core_main_conf_t *cmcf = ngx_stream_conf_get_module_main_conf(cf, OL_CORE_MODULE);
    ngx_array_t *array = &cmcf->phases[ol_phases[phase]].handlers;
    ngx_stream_handler_pt *handlers;

    if (ngx_array_push(array) == NULL) {
        return false;
    }

    handlers = array->elts;
    ngx_memmove(&handlers[1], &handlers[0], (array->nelts - 1) * sizeof(*handlers));
    handlers[0] = handler;
    return true;
}


/* Makes `handler` the first of its phase in the phase engine of `cycle`, if it is installed. */
void
ol_stream_move_handler_first(ngx_cycle_t *cycle, ngx_stream_handler_pt handler)
{
    ngx_stream_conf_ctx_t        *ctx = NULL;
    ngx_stream_core_main_conf_t  *cmcf;
    ngx_stream_phase_handler_t   *handlers;
    ngx_uint_t                    i;

    /* `imports` may refer to a stream module that a reload has unloaded. */
    for (i = 0; i < cycle->modules_n; i++) {
        if (cycle->modules[i] == imports.ngx_stream_module) {
            ctx = (ngx_stream_conf_ctx_t *) cycle->conf_ctx[cycle->modules[i]->index];
        }
    }

    if (ctx == NULL) {
        return;
    }

    cmcf = ctx->main_conf[OL_CORE_MODULE.ctx_index];
    handlers = cmcf->phase_engine.handlers;

    for (i = 0; handlers[i].checker != NULL && handlers[i].handler != handler; i++) { /* void */ }

    for ( ; handlers[i].checker != NULL && i > 0 && handlers[i - 1].next == handlers[i].next; i--) {
        handlers[i].handler = handlers[i - 1].handler;
        handlers[i - 1].handler = handler;
    }
}


ngx_stream_content_handler_pt *
ol_stream_get_content_handler(ngx_conf_t *cf)
{
    ngx_stream_core_srv_conf_t *cscf = ngx_stream_conf_get_module_srv_conf(cf, OL_CORE_MODULE);

    return &cscf->handler;
}


ol_session_t
ol_stream_describe_session(ngx_stream_session_t *s, ngx_uint_t module_index)
{
    return (ol_session_t) { s, s->connection, s->srv_conf[module_index], &s->ctx[module_index] };
}


ngx_str_t
ol_stream_get_variable(ngx_stream_session_t *s, ngx_uint_t index)
{
    ngx_stream_variable_value_t *v = imports.ngx_stream_get_flushed_variable(s, index);

    if (v == NULL || v->not_found) {
        return (ngx_str_t) ngx_null_string;
    }

    return (ngx_str_t) { v->len, v->data };
}


ngx_str_t
ol_stream_run_script(ngx_stream_session_t *s, ngx_stream_complex_value_t *script)
{
    ngx_str_t  text;

    if (imports.ngx_stream_complex_value(s, script, &text) != NGX_OK) {
        return (ngx_str_t) ngx_null_string;
    }

    return text;
}


/*
 * Calls `read(data)` on a copy of the session's cached variables and regex captures. Does not call
 * it if allocation fails.
 */
void
ol_stream_read_without_side_effects(ngx_stream_session_t *s, void (*read)(void *), void *data)
{
    ngx_stream_core_main_conf_t *cmcf = ngx_stream_get_module_main_conf(s, OL_CORE_MODULE);
    ngx_pool_t *pool = s->connection->pool;
    ngx_stream_session_t saved = *s;
    size_t size = cmcf->variables.nelts * sizeof(ngx_stream_variable_value_t);
    void *variables = ngx_palloc(pool, size);

    if (variables == NULL) {
        return;
    }

#if (NGX_PCRE)
    if (s->captures != NULL) {
        int *captures = ngx_palloc(pool, cmcf->ncaptures * sizeof(int));

        if (captures == NULL) {
            return;
        }
        s->captures = memcpy(captures, s->captures, cmcf->ncaptures * sizeof(int));
    }
#endif

    s->variables = memcpy(variables, s->variables, size);
    read(data);
    *s = saved;
}


ngx_connection_t *
ol_stream_get_upstream(ngx_connection_t *client)
{
    ngx_stream_session_t *s = client->data;

    return s->upstream ? s->upstream->peer.connection : NULL;
}


void
ol_stream_run_phases(ngx_stream_session_t *s)
{
    imports.ngx_stream_core_run_phases(s);
}


void
ol_stream_finalize_session(ngx_stream_session_t *s, ngx_uint_t status)
{
    imports.ngx_stream_finalize_session(s, status);
}
