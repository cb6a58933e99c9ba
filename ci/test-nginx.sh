#!/usr/bin/env bash
# Usage: ci/test-nginx.sh NGINX MODULE [--install]
# Runs t/. Without Test::Nginx it reports each file as skipped, or with --install installs
# the library from CPAN into build/perl.
. ci/lib.sh

export PERL5LIB=$PWD/build/perl/lib/perl5${PERL5LIB:+:$PERL5LIB}
if ! perl -e 'require Test::Nginx::Socket' 2>/dev/null; then
    if [[ ${3:-} != --install ]]; then
        printf 'test %s ... ignored, requires Test::Nginx (make test-nginx installs it)\n' t/*.t
        exit
    fi
    ci/setup.sh perl
    log_info "Installing from CPAN into build/perl: Test::Nginx"
    cpanm --notest --local-lib build/perl Test::Nginx
fi

port=$(find_free_port $((10000 + RANDOM % 1900)))
TEST_NGINX_BINARY=$(realpath "$1") TEST_NGINX_LOAD_MODULES=$(realpath "$2") \
    TEST_NGINX_SERVER_PORT=127.0.0.1:$port TEST_NGINX_CLIENT_PORT=$port prove t
