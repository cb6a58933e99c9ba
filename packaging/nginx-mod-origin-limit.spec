# `make rpm` builds this for the installed nginx, and defines module_version, nginx_binary,
# nginx_version and nginx_modules. The build downloads crates and the source of that nginx.

# Release builds have no debug information.
%global debug_package %{nil}
# Rust's linker cannot read the C parts if gcc defers their code generation.
%global _lto_cflags %{nil}

Name:           nginx-mod-origin-limit
Version:        %{module_version}
Release:        1.nginx%{nginx_version}%{?dist}
Summary:        Exact rate limiter for nginx
License:        BSD-2-Clause
Source0:        origin_limit-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64

# Rust 1.100 or later must be on PATH. The distribution's package may be too old.
BuildRequires:  gcc make clang-devel openssl-devel pcre2-devel zlib-devel
# Fedora and RHEL name an nginx version in the first way, and nginx.org in the second.
Requires:       (nginx(abi) = %{nginx_version} or nginx-r%{nginx_version})

%description
Sliding-window quotas with their headers, a drop-in replacement for limit_req,
fleet-wide limits through Redis, and a gate that protects a backend from cache
misses. The package includes the origin-limit command, the resty.origin_limit
Lua library and example configurations.

%prep
%autosetup -n origin_limit-%{version}

%build
ci/system-module.sh %{nginx_binary} build/system
bash -c '. ci/lib.sh; build_command build/origin-limit'

%install
DESTDIR=%{buildroot} LUA_DIR=%{_datadir}/lua/5.1 ci/install.sh
install -D -t %{buildroot}%{_bindir} build/origin-limit
# The nginx.conf of Fedora and RHEL includes this directory. That of nginx.org does not.
mkdir -p %{buildroot}%{_datadir}/nginx/modules
echo 'load_module "%{nginx_modules}/ngx_http_origin_limit_module.so";' \
    >%{buildroot}%{_datadir}/nginx/modules/mod-http-origin-limit.conf

%check
ci/smoke-test.sh %{nginx_binary} %{buildroot}%{nginx_modules}/ngx_http_origin_limit_module.so \
    %{buildroot}%{_bindir}/origin-limit

%files
%license LICENSE
%doc README.md CHANGELOG.md docs nginx-conf
%{nginx_modules}/ngx_http_origin_limit_module.so
%{_bindir}/origin-limit
%{_datadir}/lua/5.1/resty
%{_datadir}/nginx/modules/mod-http-origin-limit.conf
